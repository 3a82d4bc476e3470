#include "runtime/engine/page_pool.h"

#include <xxhash.h>

#include <algorithm>
#include <array>

#include "core/status.h"
#include "kernels/attention_args.h"

namespace moiety {
namespace {

template <typename Block>
PageKey KeyOf(const Block& block) {
  const XXH128_hash_t hash = XXH3_128bits(&block, sizeof(block));
  return {hash.low64, hash.high64};
}

}  // namespace

PageKey RootKey(uint64_t base_epoch, uint64_t adapter_id, bool with_routes, std::string_view salt) {
  const XXH128_hash_t salted = XXH3_128bits(salt.data(), salt.size());
  return KeyOf(std::array<uint64_t, 5>{base_epoch, adapter_id, with_routes, salted.low64, salted.high64});
}

PageKey NextKey(const PageKey& previous, std::span<const int32_t> tokens) {
  struct {
    std::array<uint64_t, 2> previous;
    std::array<int32_t, kPageSize + 2> tokens;  // An even count leaves no padding to hash.
  } block = {{previous.first, previous.second}, {}};
  std::copy(tokens.begin(), tokens.end(), block.tokens.begin());
  return KeyOf(block);
}

PagePool::PagePool(int pages) : pages_(pages + 2) {
  for (const int32_t head : {list_head(false), list_head(true)}) pages_[head].previous = pages_[head].next = head;
  for (int32_t page = pages - 1; page >= 0; --page) LinkAfter(list_head(false), page);
}

int32_t PagePool::Allocate() {
  MOIETY_CHECK(available_ > 0);
  const bool only_evict_last = pages_[list_head(false)].next == list_head(false);
  const int32_t page = pages_[list_head(only_evict_last)].next;
  Hold(page);
  pages_[page].evict_last = false;
  if (std::exchange(pages_[page].cached, false)) cache_.erase(pages_[page].key);
  pages_[page].routes.clear();
  return page;
}

void PagePool::Hold(int32_t page) {
  Page& held = pages_[page];
  if (held.holders++ > 0) return;
  pages_[held.previous].next = held.next;
  pages_[held.next].previous = held.previous;
  --available_;
}

void PagePool::Release(int32_t page) {
  MOIETY_CHECK(held(page));
  Page& released = pages_[page];
  if (--released.holders > 0) return;
  // A cached page goes to the back of its list. Any other is worth nothing, and goes to the front.
  LinkAfter(released.cached ? pages_[list_head(released.evict_last)].previous : list_head(false), page);
}

int32_t PagePool::Find(const PageKey& key) const {
  const auto found = cache_.find(key);
  return found == cache_.end() ? kNoPage : found->second;
}

void PagePool::Publish(int32_t page, const PageKey& key) {
  if (!cache_.emplace(key, page).second) return;
  pages_[page].cached = true;
  pages_[page].key = key;
}

void PagePool::ClearCache() {
  for (const auto& [key, page] : cache_) pages_[page].cached = false;
  cache_.clear();
}

void PagePool::LinkAfter(int32_t place, int32_t page) {
  pages_[page].previous = place;
  pages_[page].next = pages_[place].next;
  pages_[pages_[place].next].previous = page;
  pages_[place].next = page;
  ++available_;
}

}  // namespace moiety
