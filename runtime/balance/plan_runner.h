// Moves experts from their live placement to a planned one, layer by layer and a limited number of bytes between any
// two steps. It runs on rank 0's step thread.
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

  // Has each rank send up to `step_bytes`, and switches the layer once all its experts are in the move buffers. Returns
  // the number of experts that switched. With `wait`, it returns only when the devices have done this.
  StatusOr<int64_t> Advance(bool wait);
  // Sends the current layer again from its start, because the move buffers are lost or out of date.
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
