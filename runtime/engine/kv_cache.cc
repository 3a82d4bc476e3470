#include "runtime/engine/kv_cache.h"

#include <algorithm>
#include <limits>
#include <utility>

#include "runtime/engine/pools.h"

namespace moiety {

int KvCache::Pool::FirstPage(int position) const {
  return shape.window == 0 ? 0 : std::max(position - shape.window + 1, 0) / shape.page_tokens;
}

int KvCache::Pool::PagesFor(int positions) const { return static_cast<int>(CeilDiv(positions, shape.page_tokens)); }

KvCache::KvCache(const EngineLimits& limits, bool prefix_caching)
    : boundary_tokens_(BoundaryTokens(limits)),
      tokens_past_boundary_(TokensPastBoundary(limits)),
      lookahead_(limits.draft_tokens > 0 ? 1 : 0),
      route_width_(limits.moe_layers * limits.top_k),
      prefix_caching_(prefix_caching) {
  for (const PoolShape& shape : PoolsOf(limits)) {
    MOIETY_CHECK(shape.pages >= PagesToDecode(shape, limits), "a pool cannot hold one sequence");
    pools_.push_back({shape, PagePool(shape.pages)});
  }
}

int64_t KvCache::used_pages() const {
  int64_t most = 0;
  for (const Pool& pool : pools_) {
    const int64_t used = pool.pages.size() - pool.pages.available();
    most = std::max(most, CeilDiv(used * pools_.front().pages.size(), pool.pages.size()));
  }
  return most;
}

KvCache::Admission KvCache::Admit(Sequence& sequence, int end) {
  const Prefix prefix = FindPrefix(sequence);
  if (prefix.more_promised) return {Admission::Outcome::kWaitForPrefix};
  const auto has_room = [&](const Pool& pool) { return HasRoom(pool, prefix.length, end); };
  if (!std::all_of(pools_.begin(), pools_.end(), has_room)) return {Admission::Outcome::kNoRoom};

  SequencePages& own = sequence.pages;
  for (Pool& pool : pools_) {
    Table& table = own.tables_.emplace_back();
    table.first_held = table.sent_to_ranks = pool.FirstPage(prefix.length);
    table.pages.assign(table.first_held, kNoPage);
    for (const int32_t page : pool.hits) {
      pool.pages.Hold(page);
      pool.pages.EvictLast(page);
      table.pages.push_back(page);
    }
    while (pool.shape.window == 0 && table.size() < pool.PagesFor(end)) table.pages.push_back(pool.pages.Allocate());
  }
  own.published_ = prefix.length;
  own.divergence_ = prefix.divergence;
  own.publishes_ = prefix_caching_;
  own.promised_ = prefix_caching_ ? BoundaryBefore(sequence.length() - lookahead_) : 0;
  for (int at = own.published_; at < own.promised_; at += kPageSize) ++promises_[KeyAt(sequence, at + kPageSize)];
  if (sequence.job->request.return_routed_experts) CopyCachedRoutes(sequence, prefix.length);
  return {Admission::Outcome::kAdmitted, prefix.length};
}

void KvCache::SlideWindows(Sequence& sequence) {
  SequencePages& own = sequence.pages;
  // A sequence that publishes keeps the window before its last boundary, so that wherever it stops, a request that
  // continues it finds that window in the prefix cache.
  const int position =
      own.publishes_ ? BoundaryBefore(std::min(sequence.planned, sequence.length() - 1)) : sequence.planned;
  for (size_t index = 1; index < pools_.size(); ++index) {
    Pool& pool = pools_[index];
    Table& table = own.tables_[index];
    for (int& entry = table.first_held; entry < pool.FirstPage(position); ++entry) {
      const int32_t page = table.pages[entry];
      // The step that fills the page may still be in flight, but any step that reuses the page will run after it.
      if (own.publishes_) pool.pages.Publish(page, KeyAt(sequence, (entry + 1) * pool.shape.page_tokens));
      const auto in_window_of = [&](int boundary) {
        return entry >= pool.FirstPage(boundary) && entry < pool.PagesFor(boundary);
      };
      // Later requests are likely to start where this prompt diverged from another, or where it ends.
      if (in_window_of(own.divergence_) || in_window_of(BoundaryBefore(sequence.job->prompt_length() - 1))) {
        pool.pages.EvictLast(page);
      }
      pool.pages.Release(page);
    }
  }
}

int64_t KvCache::MostPositions(const Sequence& sequence) const {
  int64_t most = std::numeric_limits<int64_t>::max();
  for (size_t index = 0; index < pools_.size(); ++index) {
    const Pool& pool = pools_[index];
    const int64_t pages = int64_t{sequence.pages.tables_[index].size()} + pool.pages.available();
    most = std::min(most, pages * pool.shape.page_tokens);
  }
  return most;
}

void KvCache::Extend(Sequence& sequence, int end, std::vector<PageUpdate>& updates) {
  for (int index = 0; index < std::ssize(pools_); ++index) {
    Pool& pool = pools_[index];
    Table& table = sequence.pages.tables_[index];
    while (table.size() * pool.shape.page_tokens < end) table.pages.push_back(pool.pages.Allocate());
    for (int& entry = table.sent_to_ranks; entry < table.size(); ++entry) {
      updates.push_back({index, sequence.sequence_index, entry, table.pages[entry]});
    }
  }
}

void KvCache::Release(Sequence& sequence) {
  StopPublishing(sequence);
  for (size_t index = 0; index < pools_.size(); ++index) {
    const Table& table = sequence.pages.tables_[index];
    // Pages are evicted in the order of their release. The last goes first, as it is useless without those before it.
    for (int entry = table.size() - 1; entry >= table.first_held; --entry) {
      pools_[index].pages.EvictLast(table.pages[entry]);
      pools_[index].pages.Release(table.pages[entry]);
    }
  }
  sequence.pages.tables_.clear();
}

void KvCache::Computed(Sequence& sequence, int begin, int end, std::span<const int32_t> routes) {
  SequencePages& own = sequence.pages;
  if (!own.publishes_) return;
  for (int position = begin; !routes.empty(); ++position, routes = routes.subspan(route_width_)) {
    std::vector<int32_t>& stored = pools_.front().pages.routes(own.tables_.front().pages[position / kPageSize]);
    stored.insert(stored.end(), routes.begin(), routes.begin() + route_width_);
  }
  while (own.published_ + kPageSize <= end) {
    own.published_ += kPageSize;
    const PageKey& key = KeyAt(sequence, own.published_);
    for (size_t index = 0; index < pools_.size(); ++index) {
      const int tokens = pools_[index].shape.page_tokens;
      const int entry = own.published_ / tokens - 1;
      const Table& table = own.tables_[index];
      if (own.published_ % tokens == 0 && entry >= table.first_held) {
        pools_[index].pages.Publish(table.pages[entry], key);
      }
    }
    if (own.published_ <= own.promised_) DropPromise(key);
  }
}

void KvCache::StopPublishing(Sequence& sequence) {
  SequencePages& own = sequence.pages;
  for (int at = own.published_; at < own.promised_; at += kPageSize) DropPromise(KeyAt(sequence, at + kPageSize));
  own.promised_ = 0;
  own.publishes_ = false;
}

void KvCache::Invalidate() {
  ++invalidations_;
  for (Pool& pool : pools_) pool.pages.ClearCache();
}

const PageKey& KvCache::KeyAt(Sequence& sequence, int end) const {
  MOIETY_CHECK(end + lookahead_ <= sequence.length());
  std::vector<PageKey>& keys = sequence.pages.keys_;
  while (std::ssize(keys) < end / kPageSize) {
    const auto tokens = std::span(sequence.tokens).subspan(keys.size() * kPageSize, kPageSize + lookahead_);
    keys.push_back(NextKey(keys.empty() ? sequence.pages.root_key_ : keys.back(), tokens));
  }
  return keys[end / kPageSize - 1];
}

KvCache::Prefix KvCache::FindPrefix(Sequence& sequence) {
  for (Pool& pool : pools_) pool.hits.clear();
  if (!prefix_caching_) return {};
  const Job& job = *sequence.job;
  const uint64_t adapter = job.adapter ? job.adapter->version().id : 0;
  const PageKey root = RootKey(invalidations_, adapter, job.request.return_routed_experts, job.request.cache_salt);
  if (std::exchange(sequence.pages.root_key_, root) != root) sequence.pages.keys_.clear();
  if (sequence.scoring()) return {};  // Scoring needs the logits of every position, and those are not cached.

  const int longest = BoundaryBefore(sequence.length() - 1);  // The last token is always computed, for its logits.
  Prefix prefix = {.divergence = FindHits(pools_.front(), sequence, longest)};
  prefix.length = prefix.divergence;
  // When one pool shortens the prefix, a pool with a window needs other pages, so all search again until they agree.
  for (int before = -1; pools_.size() > 1 && before != prefix.length;) {
    before = prefix.length;
    for (Pool& pool : pools_) prefix.length = FindHits(pool, sequence, prefix.length);
  }
  for (int at = prefix.length; at < std::min(prefix.divergence + boundary_tokens_, longest); at += kPageSize) {
    prefix.more_promised |= promises_.contains(KeyAt(sequence, at + kPageSize));
  }
  return prefix;
}

int KvCache::FindHits(Pool& pool, Sequence& sequence, int boundary) const {
  const int tokens = pool.shape.page_tokens;
  pool.hits.clear();
  for (int entry = pool.FirstPage(boundary); entry < boundary / tokens;) {
    if (const int32_t page = pool.pages.Find(KeyAt(sequence, (entry + 1) * tokens)); page != kNoPage) {
      pool.hits.push_back(page);
      ++entry;
      continue;
    }
    // This page is missing, and a row at any later boundary up to the one just tried would attend to it. So fall back
    // to the boundary before it. Without a window the hits so far serve; with one, the search starts again.
    boundary = BoundaryBefore(entry * tokens);
    entry = pool.shape.window == 0 ? boundary / tokens : pool.FirstPage(boundary);
    pool.hits.resize(entry - pool.FirstPage(boundary));
  }
  return boundary;
}

bool KvCache::HasRoom(const Pool& pool, int cached_tokens, int end) const {
  if (pool.shape.window > 0) end = std::min(end, cached_tokens + tokens_past_boundary_);
  const auto held_by_others =
      std::count_if(pool.hits.begin(), pool.hits.end(), [&](int32_t page) { return pool.pages.held(page); });
  // Leave some pages for the running sequences to grow into, or they would at once preempt the one just admitted.
  const int headroom = pool.pages.available() < pool.pages.size() ? pool.pages.size() / 100 : 0;
  return pool.PagesFor(end) - pool.FirstPage(cached_tokens) - held_by_others + headroom <= pool.pages.available();
}

void KvCache::CopyCachedRoutes(Sequence& sequence, int cached_tokens) {
  std::vector<int32_t>& routes = sequence.output.routed_experts;
  for (; sequence.routed < cached_tokens; ++sequence.routed) {
    const std::vector<int32_t>& stored =
        pools_.front().pages.routes(sequence.pages.tables_.front().pages[sequence.routed / kPageSize]);
    const auto first = stored.begin() + sequence.routed % kPageSize * route_width_;
    routes.insert(routes.end(), first, first + route_width_);
  }
}

void KvCache::DropPromise(const PageKey& key) {
  const auto found = promises_.find(key);
  if (--found->second == 0) promises_.erase(found);
}

}  // namespace moiety
