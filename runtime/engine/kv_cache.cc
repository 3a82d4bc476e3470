#include "runtime/engine/kv_cache.h"

#include <algorithm>

#include "kernels/attention_args.h"

namespace moiety {

KvCache::KvCache(int pages, int route_width, bool prefix_caching)
    : pool_(pages), route_width_(route_width), prefix_caching_(prefix_caching) {}

KvCache::Seating KvCache::Seat(Sequence& sequence) {
  if (!FindPrefix(sequence)) return Seating::kPrefixComing;
  const int pages = (sequence.known() + kPageSize - 1) / kPageSize;
  const auto shared = std::count_if(hits_.begin(), hits_.end(), [this](int32_t page) { return pool_.held(page); });
  // Filling the last pages would only have a running sequence preempt this one again.
  const int headroom = used_pages() > 0 ? pool_.size() / 100 : 0;
  if (pages - shared + headroom > pool_.available()) return Seating::kNoRoom;

  sequence.pages = hits_;
  for (const int32_t page : hits_) pool_.Hold(page);
  while (std::ssize(sequence.pages) < pages) sequence.pages.push_back(pool_.Allocate());
  sequence.published = static_cast<int>(hits_.size());
  sequence.planned = sequence.published * kPageSize;
  sequence.publishes = prefix_caching_;
  sequence.promised = prefix_caching_ ? sequence.known() / kPageSize : 0;
  for (int page = sequence.published; page < sequence.promised; ++page) ++promises_[KeyOf(sequence, page)];
  if (sequence.job->request.return_routed_experts) TakeCachedRoutes(sequence);
  return Seating::kSeated;
}

bool KvCache::Grow(Sequence& sequence) {
  if (pool_.available() == 0) return false;
  sequence.pages.push_back(pool_.Allocate());
  return true;
}

void KvCache::Release(Sequence& sequence) {
  StopPublishing(sequence);
  // Last page first, since a page is of no use without those before it.
  std::for_each(sequence.pages.rbegin(), sequence.pages.rend(), [this](int32_t page) { pool_.Release(page); });
  sequence.pages.clear();
  sequence.planned = 0;
  ++sequence.run;
}

void KvCache::Computed(Sequence& sequence, int begin, int end, std::span<const int32_t> routes) {
  if (!sequence.publishes) return;
  for (int position = begin; !routes.empty(); ++position, routes = routes.subspan(route_width_)) {
    std::vector<int32_t>& kept = pool_.routes(sequence.pages[position / kPageSize]);
    kept.insert(kept.end(), routes.begin(), routes.begin() + route_width_);
  }
  for (; sequence.published < end / kPageSize; ++sequence.published) {
    const PageKey& key = KeyOf(sequence, sequence.published);
    pool_.Publish(sequence.pages[sequence.published], key);
    if (sequence.published < sequence.promised) Withdraw(key);
  }
}

void KvCache::StopPublishing(Sequence& sequence) {
  for (int page = sequence.published; page < sequence.promised; ++page) Withdraw(sequence.keys[page]);
  sequence.promised = 0;
  sequence.publishes = false;
}

void KvCache::Invalidate() {
  ++base_commit_;
  pool_.ClearCache();
}

const PageKey& KvCache::KeyOf(Sequence& sequence, int page) const {
  std::vector<PageKey>& keys = sequence.keys;
  while (std::ssize(keys) <= page) {
    const auto tokens = std::span(sequence.tokens).subspan(keys.size() * kPageSize, kPageSize);
    keys.push_back(NextKey(keys.empty() ? sequence.root : keys.back(), tokens));
  }
  return keys[page];
}

bool KvCache::FindPrefix(Sequence& sequence) {
  hits_.clear();
  if (!prefix_caching_) return true;
  const Job& job = *sequence.job;
  const uint64_t adapter = job.adapter ? job.adapter->version().id : 0;
  const PageKey root = RootKey(base_commit_, adapter, job.request.return_routed_experts);
  if (std::exchange(sequence.root, root) != root) sequence.keys.clear();
  if (job.scoring) return true;  // A cached page has no logits.
  // The last token is always computed, for its logits.
  for (int index = 0; index < (sequence.known() - 1) / kPageSize; ++index) {
    const PageKey& key = KeyOf(sequence, index);
    const int32_t page = pool_.Find(key);
    if (page == kNoPage) return !promises_.contains(key);
    hits_.push_back(page);
  }
  return true;
}

void KvCache::TakeCachedRoutes(Sequence& sequence) {
  std::vector<int32_t>& routes = sequence.output.routed_experts;
  for (; sequence.routed < sequence.planned; ++sequence.routed) {
    const std::vector<int32_t>& kept = pool_.routes(sequence.pages[sequence.routed / kPageSize]);
    const auto first = kept.begin() + sequence.routed % kPageSize * route_width_;
    routes.insert(routes.end(), first, first + route_width_);
  }
}

void KvCache::Withdraw(const PageKey& promise) {
  const auto found = promises_.find(promise);
  if (--found->second == 0) promises_.erase(found);
}

}  // namespace moiety
