// Which sequence holds which pages, in one data-parallel group.
#pragma once

#include <absl/container/flat_hash_map.h>

#include <cstdint>
#include <span>
#include <vector>

#include "runtime/engine/job.h"
#include "runtime/engine/page_pool.h"

namespace moiety {

// A page may be given away while a step in flight uses it: the device runs steps in order.
class KvCache {
 public:
  // `route_width` is MoE layers x top_k.
  KvCache(int pages, int route_width, bool prefix_caching);

  int used_pages() const { return pool_.size() - pool_.available(); }

  enum class Seating {
    kSeated,
    kPrefixComing,  // A running sequence is about to publish its next page.
    kNoRoom,
  };
  // Gives a waiting sequence the pages for all its tokens, cached ones first, and sets `planned` past those.
  Seating Seat(Sequence& sequence);
  // Gives a running sequence one more page, if there is one.
  bool Grow(Sequence& sequence);
  void Release(Sequence& sequence);

  // A step has computed the positions [begin, end) of a running sequence. `routes` may be empty.
  void Computed(Sequence& sequence, int begin, int end, std::span<const int32_t> routes);
  void StopPublishing(Sequence& sequence);
  // No page computed so far is ever found again. Running sequences must stop publishing.
  void Invalidate();

 private:
  const PageKey& KeyOf(Sequence& sequence, int page) const;
  // Fills `hits_`; false if the page after them is promised.
  bool FindPrefix(Sequence& sequence);
  void TakeCachedRoutes(Sequence& sequence);
  void Withdraw(const PageKey& promise);

  PagePool pool_;
  int route_width_;
  bool prefix_caching_;
  uint64_t base_commit_ = 0;
  absl::flat_hash_map<PageKey, int> promises_;  // How many running sequences will publish each.
  std::vector<int32_t> hits_;
};

}  // namespace moiety
