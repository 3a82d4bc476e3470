// The allocator of one pool of KV pages, and the prefix cache over them. It deals in page numbers, not in memory.
#pragma once

#include <absl/container/flat_hash_map.h>

#include <cstdint>
#include <span>
#include <string_view>
#include <utility>
#include <vector>

namespace moiety {

// A prefix-cache key: a 128-bit hash of a page's tokens, all tokens before them, and the weights that computed them.
using PageKey = std::pair<uint64_t, uint64_t>;

// The key that the chain of a sequence's keys starts from. `with_routes` keeps requests that want their routed experts
// apart from the rest, since only their pages have routes stored with them. `salt` is the request's cache_salt.
PageKey RootKey(uint64_t base_epoch, uint64_t adapter_id, bool with_routes, std::string_view salt);
// The key of the page after `previous`. `tokens` are that page's, and with drafting also the token after it.
PageKey NextKey(const PageKey& previous, std::span<const int32_t> tokens);

inline constexpr int32_t kNoPage = -1;

// Pages are reference counted. A published page that nobody holds stays in the prefix cache until Allocate evicts it.
class PagePool {
 public:
  explicit PagePool(int pages);

  int size() const { return static_cast<int>(pages_.size()) - 2; }
  // The number of pages that nobody holds, whether or not they are in the prefix cache.
  int available() const { return available_; }
  bool held(int32_t page) const { return pages_[page].holders > 0; }

  // Returns a page that the caller now holds; needs available() > 0. It takes an uncached page if there is one, and
  // otherwise evicts the cached page that was released longest ago, sparing those marked by EvictLast while it can.
  int32_t Allocate();
  void Hold(int32_t page);
  void Release(int32_t page);
  // Marks a held page that later requests are likely to reuse, or takes the mark away.
  void EvictLast(int32_t page, bool marked = true) { pages_[page].evict_last = marked; }

  // The page that was published under `key`, or kNoPage.
  int32_t Find(const PageKey& key) const;
  // Enters a held page in the prefix cache, unless the key has a page already. A launched step must have filled it.
  void Publish(int32_t page, const PageKey& key);
  void ClearCache();

  // The routed experts of the page's tokens, [tokens so far, MoE layers, top_k], if its request asked for them.
  std::vector<int32_t>& routes(int32_t page) { return pages_[page].routes; }

 private:
  struct Page {
    int holders = 0;
    int32_t previous = 0;  // An available page is in one of two circular lists, in the order of eviction.
    int32_t next = 0;
    bool cached = false;
    bool evict_last = false;
    PageKey key;
    std::vector<int32_t> routes;
  };

  int32_t list_head(bool evict_last) const { return size() + (evict_last ? 1 : 0); }
  void LinkAfter(int32_t place, int32_t page);

  std::vector<Page> pages_;  // The last two are no pages, but the heads of the two lists.
  absl::flat_hash_map<PageKey, int32_t> cache_;
  int available_ = 0;
};

}  // namespace moiety
