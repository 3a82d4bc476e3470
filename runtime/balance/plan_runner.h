// Carries out one plan, a step's worth at a time, on rank 0's step thread.
#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "eplb/moves.h"
#include "runtime/engine/executor.h"
#include "runtime/worker/worker.h"

namespace moiety {

class PlanRunner {
 public:
  PlanRunner(Worker& worker, Executor& executor, Placement plan, int64_t step_bytes);

  bool done() const { return layer_ == std::ssize(plan_.layers); }
  int layer() const { return layer_; }

  // Sends up to the budget, and switches the layer once all of it has arrived. Returns the experts that switched.
  StatusOr<int64_t> Advance(bool wait);
  // Forgets what the move buffers hold.
  void RestartLayer() { schedule_.reset(); }

 private:
  void SkipUnchangedLayers();

  Worker& worker_;
  Executor& executor_;
  const Placement& live_;
  Placement plan_;
  int64_t step_bytes_;
  int layer_ = 0;
  std::optional<MoveSchedule> schedule_;
};

}  // namespace moiety
