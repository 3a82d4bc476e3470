// Rank 0's handle on all ranks.
#pragma once

#include <string>
#include <vector>

#include "core/status.h"
#include "runtime/engine/step_plan.h"

namespace moiety {

inline constexpr int kStepsInFlight = 2;

// Used by the step thread alone. A rank or device that fails ends the job.
class Executor {
 public:
  virtual ~Executor() = default;

  // Queues a step on every rank. At most kStepsInFlight may be launched and not collected.
  virtual void Launch(const StepPlan& plan) = 0;
  // Waits for the oldest step in flight.
  virtual StepResult Collect() = 0;

  // Runs a command (see Worker::AddCommand) on every rank between the same two steps. What it queues on a device comes
  // after every step launched so far, which may still be running. Returns each rank's reply, or the first error.
  virtual StatusOr<std::vector<std::string>> Call(const std::string& command, const std::string& argument) = 0;
};

}  // namespace moiety
