// Gets adapter slots for the sequences that the scheduler wants to run, and keeps any adapter from waiting for ever.
#pragma once

#include <absl/container/flat_hash_set.h>

#include <cstdint>
#include <utility>
#include <vector>

#include "core/status.h"
#include "runtime/engine/job.h"

namespace moiety {

// A request whose adapter is already in an adapter slot may overtake one that waits for a free adapter slot. After this
// many steps the waiting adapter gets priority: no request for another adapter starts, so an adapter slot comes free.
inline constexpr int kSlotPatience = 64;

class SlotBroker {
 public:
  // Call it before planning each step.
  void BeginStep();
  // Whether `sequence` may run now: it uses no adapter, or it holds an adapter slot after this call.
  bool Obtain(Sequence& sequence);
  // The jobs whose adapter could not be loaded since the last call. A job may appear twice.
  std::vector<std::pair<JobKey, Status>> TakeFailures() { return std::exchange(failures_, {}); }

 private:
  absl::flat_hash_set<uint64_t> refused_;  // Ids of the adapters that got no adapter slot in this step.
  uint64_t priority_id_ = 0;               // The id of the adapter that has priority in this step, or 0.
  uint64_t next_priority_id_ = 0;
  std::vector<std::pair<JobKey, Status>> failures_;
};

}  // namespace moiety
