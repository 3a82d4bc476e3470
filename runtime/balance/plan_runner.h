// Moves experts from their live placement to a planned one, layer by layer and a limited number of bytes between any
// two steps. It runs on rank 0's step thread.
#pragma once

#include <cstdint>
#include <future>
#include <optional>
#include <vector>

#include "eplb/moves.h"
#include "runtime/balance/commands.h"
#include "runtime/engine/executor.h"
#include "runtime/worker/worker.h"

namespace moiety {

// The copies of a move are not ordered against any device's queue, so this class orders them. A layer has four
// stages, and nothing starts until every rank has finished the background command before it:
// 1. The devices work off their queues up to a mark, while steps go on. Then no move buffer is still being read by the
//    previous layer's switch, and no expert is still being written by a push.
// 2. The experts go to the move buffers, part by part.
// 3. The ranks reserve the memory that these experts take in their expert slots, which depends on their values.
// 4. The layer switches.
class PlanRunner {
 public:
  // `step_bytes` is at most MoveBytesPerStep.
  PlanRunner(Worker& worker, Executor& executor, Placement plan, int64_t step_bytes);

  bool done() const { return layer_ == std::ssize(plan_.layers); }
  // Why the plan ended early, if it did: a layer did not fit. That layer and the later ones are as they were.
  const Status& refusal() const { return refusal_; }

  // Starts the next stage or part, unless the last is still under way. Returns the number of experts that switched.
  // With `wait`, it returns only when the devices have done all that was started.
  StatusOr<int64_t> Advance(bool wait);
  // Has the current layer sent again from its start, because the move buffers or the experts are about to change. When
  // it returns, nothing outside the devices' queues reads or writes either.
  void RestartLayer();

 private:
  Status BeginLayer();
  void StartPart(std::vector<MovePiece> pieces);
  Status FinishPart();
  StatusOr<int64_t> SwitchLayer();
  void SkipUnchangedLayers();

  Worker& worker_;
  Executor& executor_;
  const Placement& live_;
  Placement plan_;
  int64_t step_bytes_;
  int layer_ = 0;
  std::optional<MoveSchedule> schedule_;
  MovePart part_;
  std::future<CommandResult<bool>> copying_;  // Valid while `part_` is under way.
  std::future<Status> room_;                  // Valid from stage 3 to stage 4.
  Status refusal_;
};

}  // namespace moiety
