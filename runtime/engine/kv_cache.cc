#include "runtime/engine/kv_cache.h"

#include <algorithm>
#include <limits>

#include "runtime/engine/pools.h"

namespace moiety {

int KvCache::Pool::FirstPage(int position) const {
  return shape.window == 0 ? 0 : std::max(position - shape.window + 1, 0) / shape.page_tokens;
}

int KvCache::Pool::PagesFor(int positions) const { return static_cast<int>(CeilDiv(positions, shape.page_tokens)); }

KvCache::KvCache(const EngineLimits& limits, bool prefix_caching)
    : cut_tokens_(CutTokens(limits)),
      tokens_past_cut_(TokensPastCut(limits)),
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

KvCache::Seating KvCache::Seat(Sequence& sequence, int end) {
  const Prefix prefix = FindPrefix(sequence);
  if (prefix.coming) return Seating::kPrefixComing;
  const auto has_room = [&](const Pool& pool) { return HasRoom(pool, prefix.cut, end); };
  if (!std::all_of(pools_.begin(), pools_.end(), has_room)) return Seating::kNoRoom;

  for (Pool& pool : pools_) {
    HeldPages& held = sequence.pages.emplace_back();
    held.first = held.announced = pool.FirstPage(prefix.cut);
    held.ids.assign(held.first, kNoPage);
    for (const int32_t page : pool.hits) {
      pool.pages.Hold(page);
      pool.pages.Favour(page);
      held.ids.push_back(page);
    }
    while (pool.shape.window == 0 && held.end() < pool.PagesFor(end)) held.ids.push_back(pool.pages.Allocate());
  }
  sequence.planned = sequence.published = prefix.cut;
  sequence.shared = prefix.shared;
  sequence.publishes = prefix_caching_;
  sequence.promised = prefix_caching_ ? CutBefore(sequence.known() - lookahead_) : 0;
  for (int at = sequence.published; at < sequence.promised; at += kPageSize)
    ++promises_[KeyAt(sequence, at + kPageSize)];
  if (sequence.job->request.return_routed_experts) TakeCachedRoutes(sequence);
  return Seating::kSeated;
}

void KvCache::Slide(Sequence& sequence) {
  // Wherever the sequence stops, a request that continues it finds the window before its last cut.
  const int position =
      sequence.publishes ? CutBefore(std::min(sequence.planned, sequence.known() - 1)) : sequence.planned;
  for (size_t index = 1; index < pools_.size(); ++index) {
    Pool& pool = pools_[index];
    HeldPages& held = sequence.pages[index];
    const auto serves = [&](int cut) { return held.first >= pool.FirstPage(cut) && held.first < pool.PagesFor(cut); };
    for (; held.first < pool.FirstPage(position); ++held.first) {
      const int32_t page = held.ids[held.first];
      // Its step may be in flight, but any step that finds the page comes later.
      if (sequence.publishes) pool.pages.Publish(page, KeyAt(sequence, (held.first + 1) * pool.shape.page_tokens));
      if (serves(sequence.shared) || serves(CutBefore(sequence.job->prompt_length() - 1))) pool.pages.Favour(page);
      pool.pages.Release(page);
    }
  }
}

int64_t KvCache::Reach(const Sequence& sequence) const {
  int64_t reach = std::numeric_limits<int64_t>::max();
  for (size_t index = 0; index < pools_.size(); ++index) {
    const Pool& pool = pools_[index];
    reach = std::min(reach, (int64_t{sequence.pages[index].end()} + pool.pages.available()) * pool.shape.page_tokens);
  }
  return reach;
}

void KvCache::Extend(Sequence& sequence, int end, std::vector<PageUpdate>& updates) {
  for (int index = 0; index < std::ssize(pools_); ++index) {
    Pool& pool = pools_[index];
    HeldPages& held = sequence.pages[index];
    while (held.end() * pool.shape.page_tokens < end) held.ids.push_back(pool.pages.Allocate());
    for (; held.announced < held.end(); ++held.announced) {
      updates.push_back({index, sequence.slot, held.announced, held.ids[held.announced]});
    }
  }
}

void KvCache::Release(Sequence& sequence) {
  StopPublishing(sequence);
  for (size_t index = 0; index < pools_.size(); ++index) {
    const HeldPages& held = sequence.pages[index];
    // Last page first, since a page is of no use without those before it.
    for (int page = held.end() - 1; page >= held.first; --page) {
      pools_[index].pages.Favour(held.ids[page]);
      pools_[index].pages.Release(held.ids[page]);
    }
  }
  sequence.pages.clear();
  sequence.planned = 0;
  ++sequence.run;
}

void KvCache::Computed(Sequence& sequence, int begin, int end, std::span<const int32_t> routes) {
  if (!sequence.publishes) return;
  for (int position = begin; !routes.empty(); ++position, routes = routes.subspan(route_width_)) {
    std::vector<int32_t>& kept = pools_.front().pages.routes(sequence.pages.front().ids[position / kPageSize]);
    kept.insert(kept.end(), routes.begin(), routes.begin() + route_width_);
  }
  while (sequence.published + kPageSize <= end) {
    sequence.published += kPageSize;
    const PageKey& key = KeyAt(sequence, sequence.published);
    for (size_t index = 0; index < pools_.size(); ++index) {
      const int tokens = pools_[index].shape.page_tokens;
      const int page = sequence.published / tokens - 1;
      const HeldPages& held = sequence.pages[index];
      if (sequence.published % tokens == 0 && page >= held.first) pools_[index].pages.Publish(held.ids[page], key);
    }
    if (sequence.published <= sequence.promised) Withdraw(key);
  }
}

void KvCache::StopPublishing(Sequence& sequence) {
  for (int at = sequence.published; at < sequence.promised; at += kPageSize) Withdraw(KeyAt(sequence, at + kPageSize));
  sequence.promised = 0;
  sequence.publishes = false;
}

void KvCache::Invalidate() {
  ++base_commit_;
  for (Pool& pool : pools_) pool.pages.ClearCache();
}

const PageKey& KvCache::KeyAt(Sequence& sequence, int end) const {
  MOIETY_CHECK(end + lookahead_ <= sequence.known());
  std::vector<PageKey>& keys = sequence.keys;
  while (std::ssize(keys) < end / kPageSize) {
    const auto tokens = std::span(sequence.tokens).subspan(keys.size() * kPageSize, kPageSize + lookahead_);
    keys.push_back(NextKey(keys.empty() ? sequence.root : keys.back(), tokens));
  }
  return keys[end / kPageSize - 1];
}

KvCache::Prefix KvCache::FindPrefix(Sequence& sequence) {
  for (Pool& pool : pools_) pool.hits.clear();
  if (!prefix_caching_) return {};
  const Job& job = *sequence.job;
  const uint64_t adapter = job.adapter ? job.adapter->version().id : 0;
  const PageKey root = RootKey(base_commit_, adapter, job.request.return_routed_experts);
  if (std::exchange(sequence.root, root) != root) sequence.keys.clear();
  if (sequence.scoring()) return {};  // A cached page has no logits.

  const int last_cut = CutBefore(sequence.known() - 1);  // The last token is always computed, for its logits.
  Prefix prefix = {.shared = FindHits(pools_.front(), sequence, last_cut)};
  prefix.cut = prefix.shared;
  // A shorter prefix needs other pages of a window, so all pools look again until they agree.
  for (int before = -1; pools_.size() > 1 && before != prefix.cut;) {
    before = prefix.cut;
    for (Pool& pool : pools_) prefix.cut = FindHits(pool, sequence, prefix.cut);
  }
  for (int at = prefix.cut; at < std::min(prefix.shared + cut_tokens_, last_cut); at += kPageSize) {
    prefix.coming |= promises_.contains(KeyAt(sequence, at + kPageSize));
  }
  return prefix;
}

int KvCache::FindHits(Pool& pool, Sequence& sequence, int cut) const {
  const int tokens = pool.shape.page_tokens;
  pool.hits.clear();
  for (int page = pool.FirstPage(cut); page < cut / tokens;) {
    if (const int32_t found = pool.pages.Find(KeyAt(sequence, (page + 1) * tokens)); found != kNoPage) {
      pool.hits.push_back(found);
      ++page;
      continue;
    }
    // Every cut that is left after this page would read it.
    cut = CutBefore(page * tokens);
    page = pool.shape.window == 0 ? cut / tokens : pool.FirstPage(cut);
    pool.hits.resize(page - pool.FirstPage(cut));
  }
  return cut;
}

bool KvCache::HasRoom(const Pool& pool, int cut, int end) const {
  if (pool.shape.window > 0) end = std::min(end, cut + tokens_past_cut_);
  const auto shared =
      std::count_if(pool.hits.begin(), pool.hits.end(), [&](int32_t page) { return pool.pages.held(page); });
  // Filling the last pages would only have a running sequence preempt this one again.
  const int headroom = pool.pages.available() < pool.pages.size() ? pool.pages.size() / 100 : 0;
  return pool.PagesFor(end) - pool.FirstPage(cut) - shared + headroom <= pool.pages.available();
}

void KvCache::TakeCachedRoutes(Sequence& sequence) {
  std::vector<int32_t>& routes = sequence.output.routed_experts;
  for (; sequence.routed < sequence.planned; ++sequence.routed) {
    const std::vector<int32_t>& kept =
        pools_.front().pages.routes(sequence.pages.front().ids[sequence.routed / kPageSize]);
    const auto first = kept.begin() + sequence.routed % kPageSize * route_width_;
    routes.insert(routes.end(), first, first + route_width_);
  }
}

void KvCache::Withdraw(const PageKey& promise) {
  const auto found = promises_.find(promise);
  if (--found->second == 0) promises_.erase(found);
}

}  // namespace moiety
