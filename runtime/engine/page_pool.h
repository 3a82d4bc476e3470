// One pool of KV pages, and the prefix cache over them.
#pragma once

#include <absl/container/flat_hash_map.h>

#include <cstdint>
#include <span>
#include <utility>
#include <vector>

namespace moiety {

// 128 bits that stand for a page's tokens, all tokens before them, and the weights that computed them.
using PageKey = std::pair<uint64_t, uint64_t>;

// What comes before a sequence's first page. Only pages with routes may serve a request that wants them.
PageKey RootKey(uint64_t base_commit, uint64_t adapter_id, bool with_routes);
// `tokens` are a page's, and perhaps the one after them.
PageKey NextKey(const PageKey& previous, std::span<const int32_t> tokens);

inline constexpr int32_t kNoPage = -1;

// A page is held by any number of sequences. One that nobody holds stays in the cache until it is needed again.
class PagePool {
 public:
  explicit PagePool(int pages);

  int size() const { return static_cast<int>(pages_.size()) - 2; }
  // Held by nobody, cached or not.
  int available() const { return available_; }
  bool held(int32_t page) const { return pages_[page].holders > 0; }

  // Needs available() > 0. Takes an uncached page if there is one, else the cached one that was released first,
  // and a favoured one last.
  int32_t Allocate();
  void Hold(int32_t page);
  void Release(int32_t page);
  // For a held page that is likely to be found again.
  void Favour(int32_t page) { pages_[page].favoured = true; }

  int32_t Find(const PageKey& key) const;
  // For a held page that is full, and computed by a launched step. The first page published under a key stays.
  void Publish(int32_t page, const PageKey& key);
  void ClearCache();

  // [tokens computed so far, MoE layers, top_k], if the page's owner asked for routes.
  std::vector<int32_t>& routes(int32_t page) { return pages_[page].routes; }

 private:
  struct Page {
    int holders = 0;
    int32_t previous = 0;  // In one of the two rings of available pages.
    int32_t next = 0;
    bool cached = false;
    bool favoured = false;
    PageKey key;
    std::vector<int32_t> routes;
  };

  int32_t anchor(bool favoured) const { return size() + (favoured ? 1 : 0); }
  void LinkAfter(int32_t place, int32_t page);

  std::vector<Page> pages_;  // The last two only anchor the rings.
  absl::flat_hash_map<PageKey, int32_t> cache_;
  int available_ = 0;
};

}  // namespace moiety
