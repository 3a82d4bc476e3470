// The pool of recurrent states. Each page holds one state of every recurrent layer, which is updated in place until the
// page's last position is computed (see kernels/recurrent_args.h). A full page never changes, so it is a snapshot that
// any number of sequences may start from.
#pragma once

#include <cstdint>
#include <limits>

#include "runtime/engine/cache_pool.h"

namespace moiety {

// A sequence reserves at admission all the pages that it can come to hold, so it is never preempted for lack of one.
// Pages that are reserved but not held go on serving the prefix cache.
//
// A prefill keeps snapshots only where later requests are likely to start: where its prompt diverges from a cached one,
// and where that prompt ends. Decoding leaves one in every page, of which the latest is evicted last.
class StatePool final : public CachePool {
 public:
  StatePool(const EngineLimits& limits, int index);

  int used() const override { return reserved_; }
  bool HasRoom(const Sequence& sequence, int /*end*/) const override { return reserved_ + Needs(sequence) <= size(); }
  void Admit(Sequence& sequence, int end) override;
  void Slide(Sequence& sequence) override;
  int64_t MostPositions(const Sequence& /*sequence*/) const override { return std::numeric_limits<int64_t>::max(); }
  void Release(Sequence& sequence) override;

 private:
  void Grow(Sequence& sequence, int end) override;
  // Whether other prompts are likely to start from the sequence's snapshot at this boundary.
  bool IsShared(const Sequence& sequence, int boundary) const;
  bool PrefillKeeps(const Sequence& sequence, int boundary) const;
  // The pages to reserve for a sequence that is about to start.
  int Needs(const Sequence& sequence) const;
  void Reserve(PageTable& table, int pages);
  // Moves the sequence's snapshot at `boundary`, if it is still cached, to the back of either order of eviction.
  void Requeue(Sequence& sequence, int boundary, bool evict_last);

  int reserved_ = 0;
};

}  // namespace moiety
