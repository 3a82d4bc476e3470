// Gets adapter slots for sequences, and sees that no adapter waits for ever.
#pragma once

#include <absl/container/flat_hash_set.h>

#include <cstdint>
#include <utility>
#include <vector>

#include "core/status.h"
#include "runtime/engine/job.h"

namespace moiety {

// Requests whose adapter is resident overtake one that waits for a slot. After this many steps they stop starting,
// so that a slot comes free.
inline constexpr int kSlotPatience = 64;

class SlotBroker {
 public:
  void BeginStep();
  // Whether `sequence` may run now: it needs no slot, or holds one.
  bool Obtain(Sequence& sequence);
  // The jobs whose adapter cannot be loaded. One may appear twice.
  std::vector<std::pair<JobKey, Status>> TakeFailures() { return std::exchange(failures_, {}); }

 private:
  absl::flat_hash_set<uint64_t> refused_;  // In this step.
  uint64_t favoured_ = 0;                  // The adapter that has run out of patience, if any.
  uint64_t next_favoured_ = 0;
  std::vector<std::pair<JobKey, Status>> failures_;
};

}  // namespace moiety
