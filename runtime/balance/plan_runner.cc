#include "runtime/balance/plan_runner.h"

#include <algorithm>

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
  if (!wait && ((copying_.valid() && !IsReady(copying_)) || (room_.valid() && !IsReady(room_)))) return 0;
  RETURN_IF_ERROR(FinishPart());
  int64_t switched = 0;
  if (!schedule_) {
    RETURN_IF_ERROR(BeginLayer());
  } else if (!schedule_->done()) {
    StartPart(schedule_->NextStep());
  } else if (!room_.valid()) {
    room_ = executor_.Start(kMakeRoomForExperts, {layer_, plan_.layers[layer_]});
  } else {
    ASSIGN_OR_RETURN(switched, SwitchLayer());
  }
  if (wait) {
    RETURN_IF_ERROR(FinishPart());
    if (room_.valid()) room_.wait();
    RETURN_IF_ERROR(executor_.Call(kFinishMoves));
  }
  return switched;
}

void PlanRunner::RestartLayer() {
  if (copying_.valid()) copying_.wait();
  if (room_.valid()) room_.get().IgnoreError();  // It is asked again.
  part_.pieces.clear();
  schedule_.reset();
}

Status PlanRunner::BeginLayer() {
  const MoveLimits limits{ExpertMemory(worker_.parameters(), layer_).expert_bytes(), step_bytes_};
  schedule_.emplace(live_.layers[layer_], plan_.layers[layer_], worker_.world().host_leaders(), limits);
  RETURN_IF_ERROR(executor_.Call(kMarkQueue));
  StartPart({});  // It only waits for the mark.
  return OkStatus();
}

void PlanRunner::StartPart(std::vector<MovePiece> pieces) {
  part_ = {layer_, std::move(pieces)};
  copying_ = executor_.Start(kCopyExperts, part_);
}

Status PlanRunner::FinishPart() {
  if (!copying_.valid()) return OkStatus();
  ASSIGN_OR_RETURN(const std::vector<bool> in_outbox, copying_.get());
  return std::ranges::count(in_outbox, true) > 0 ? executor_.Call(kSendExperts, part_) : OkStatus();
}

StatusOr<int64_t> PlanRunner::SwitchLayer() {
  const Status room = room_.get();
  if (absl::IsResourceExhausted(room)) {
    refusal_ = WithContext(room, absl::StrCat("the experts of MoE layer ", layer_, " cannot move"));
    layer_ = static_cast<int>(plan_.layers.size());
    return 0;
  }
  RETURN_IF_ERROR(room);
  const int64_t switched = CountMoves(live_.layers[layer_], plan_.layers[layer_]);
  RETURN_IF_ERROR(executor_.Call(kSwitchLayer, {layer_, plan_.layers[layer_]}));
  schedule_.reset();
  SkipUnchangedLayers();
  return switched;
}

void PlanRunner::SkipUnchangedLayers() {
  while (!done() && plan_.layers[layer_] == live_.layers[layer_]) ++layer_;
}

}  // namespace moiety
