#include "runtime/balance/plan_runner.h"

#include "runtime/balance/commands.h"
#include "runtime/balance/expert_memory.h"

namespace moiety {

PlanRunner::PlanRunner(Worker& worker, Executor& executor, Placement plan, int64_t step_bytes)
    : worker_(worker),
      executor_(executor),
      live_(worker.parameters().placement()),
      plan_(std::move(plan)),
      step_bytes_(step_bytes) {
  SkipUnchangedLayers();
}

StatusOr<int64_t> PlanRunner::Advance(bool wait) {
  const std::vector<int32_t>& slots = plan_.layers[layer_];
  if (!schedule_) {
    const MoveLimits limits{ExpertMemory(worker_.parameters(), layer_).expert_bytes(), step_bytes_};
    schedule_.emplace(live_.layers[layer_], slots, worker_.world().host_leaders(), limits);
  }
  MoveOrder order{.moe_layer = layer_, .pieces = schedule_->NextStep(), .wait = wait};
  int64_t switched = 0;
  if (schedule_->done()) {
    order.slots = slots;
    switched = CountMoves(live_.layers[layer_], slots);
    schedule_.reset();
  }
  RETURN_IF_ERROR(executor_.Call(kMoveExperts, order));
  SkipUnchangedLayers();
  return switched;
}

void PlanRunner::SkipUnchangedLayers() {
  while (!done() && plan_.layers[layer_] == live_.layers[layer_]) ++layer_;
}

}  // namespace moiety
