// Which sequence holds which pages, in one data-parallel group.
#pragma once

#include <absl/container/flat_hash_map.h>

#include <cstdint>
#include <span>
#include <vector>

#include "runtime/engine/job.h"
#include "runtime/engine/page_pool.h"
#include "runtime/engine/step_plan.h"

namespace moiety {

// A page may be given away while a step in flight uses it: the device runs steps in order.
class KvCache {
 public:
  KvCache(const EngineLimits& limits, bool prefix_caching);

  // The share in use of the fullest pool, in pages of the first.
  int64_t used_pages() const;

  enum class Seating {
    kSeated,
    kPrefixComing,  // A running sequence is about to publish more of its prefix.
    kNoRoom,
  };
  // Gives a waiting sequence its cached prefix and sets `planned` past it. It also gets the pages up to position `end`,
  // except in pools with a window, which only have room for its next rows.
  Seating Seat(Sequence& sequence, int end);
  // Takes from a running sequence the pages that its windows have left behind.
  void Slide(Sequence& sequence);
  // The positions that a running sequence has pages for, or could get them.
  int64_t Reach(const Sequence& sequence) const;
  // Gives it the pages up to `end`, within its reach, and lists those that the ranks do not know of.
  void Extend(Sequence& sequence, int end, std::vector<PageUpdate>& updates);
  void Release(Sequence& sequence);

  // A step has computed the positions [begin, end) of a running sequence. `routes` may be empty.
  void Computed(Sequence& sequence, int begin, int end, std::span<const int32_t> routes);
  void StopPublishing(Sequence& sequence);
  // No page computed so far is ever found again. Running sequences must stop publishing.
  void Invalidate();

 private:
  struct Pool {
    PoolShape shape;
    PagePool pages;
    std::vector<int32_t> hits;  // While seating: the cached pages from FirstPage(cut) to the cut.

    // The first page that a row at `position` reads.
    int FirstPage(int position) const;
    int PagesFor(int positions) const;
  };
  // In tokens.
  struct Prefix {
    int cut = 0;
    int shared = 0;  // The cut, had no window's page been evicted.
    bool coming = false;
  };

  int CutBefore(int position) const { return position / cut_tokens_ * cut_tokens_; }
  // Of the page that ends before position `end`.
  const PageKey& KeyAt(Sequence& sequence, int end) const;
  // Also fills each pool's hits.
  Prefix FindPrefix(Sequence& sequence);
  // The last cut up to `cut` at which `pool` has what a row reads.
  int FindHits(Pool& pool, Sequence& sequence, int cut) const;
  bool HasRoom(const Pool& pool, int cut, int end) const;
  void TakeCachedRoutes(Sequence& sequence);
  void Withdraw(const PageKey& promise);

  std::vector<Pool> pools_;
  int cut_tokens_;
  int tokens_past_cut_;
  int lookahead_;  // A draft head's entry depends on the token after it, so a page's key then holds that token too.
  int route_width_;
  bool prefix_caching_;
  uint64_t base_commit_ = 0;
  absl::flat_hash_map<PageKey, int> promises_;  // How many running sequences will publish each.
};

}  // namespace moiety
