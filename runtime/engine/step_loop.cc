#include "runtime/engine/step_loop.h"

#include <algorithm>

#include "core/text.h"

namespace moiety {

StepLoop::StepLoop(const EngineLimits& limits, bool prefix_caching, Executor& executor,
                   std::function<void(EngineStatus)> observer, WeightsState weights)
    : scheduler_(limits, prefix_caching),
      executor_(executor),
      observer_(std::move(observer)),
      weights_(std::move(weights)) {}

bool StepLoop::Advance() {
  const StepPlan* plan = stepping() ? scheduler_.Plan(admission_holds_ == 0) : nullptr;
  if (plan != nullptr) executor_.Launch(*plan);
  const int in_flight = scheduler_.steps_in_flight();
  if (in_flight == kStepsInFlight || (plan == nullptr && in_flight > 0)) scheduler_.Reconcile(executor_.Collect());
  Flush();
  return in_flight > 0;
}

void StepLoop::Flush() {
  const int running = scheduler_.running_samples();
  observer_({.counters = scheduler_.counters(),
             .step_commands = executor_.step_commands(),
             .running = running,
             .waiting = scheduler_.unfinished_samples() - running,
             .used_pages = scheduler_.used_pages(),
             .base = {base_version(), base_id(), weights_.dummy(), weights_.whole(), weights_.CheckReadable()},
             .paused = paused_,
             .weights_asleep = weights_.asleep(),
             .kv_cache_asleep = kv_cache_asleep_,
             .refusal = std::string(Refusal().message())});
  for (Delivery& delivery : scheduler_.outbox()) (*delivery.sink)(std::move(delivery.output));
  scheduler_.outbox().clear();
}

Status StepLoop::Refusal() const {
  if (weights_.asleep() || kv_cache_asleep_) {
    return absl::FailedPreconditionError("the engine is asleep; call wake_up first");
  }
  return weights_.refusal();
}

void StepLoop::SetPaused(bool paused) {
  paused_ = paused;
  if (paused) FinishSteps();
}

Status StepLoop::Sleep(int level) {
  if (level != 1 && level != 2) return Invalid("the sleep level must be 1 or 2, not ", level);
  if (weights_.asleep() && kv_cache_asleep_ && level == last_sleep_level_) return OkStatus();
  if (weights_.asleep() || kv_cache_asleep_) {
    return absl::FailedPreconditionError(
        absl::StrCat("the engine has not fully woken from sleep at level ", last_sleep_level_, "; call wake_up first"));
  }
  const auto depth = static_cast<SleepLevel>(level);
  for (const SleepGuard& guard : sleep_guards_) RETURN_IF_ERROR(guard());
  RETURN_IF_ERROR(executor_.Call(kCheckSleep, depth));

  FinishSteps();
  for (const SleepHook& hook : sleep_hooks_) hook(depth);
  scheduler_.DropCache();
  last_sleep_level_ = level;
  weights_.Sleep(depth);
  kv_cache_asleep_ = true;
  Status slept = executor_.Call(kSleep, depth);
  // Some ranks may have fallen asleep although another failed to.
  if (!slept.ok()) WakeUp({}).IgnoreError();
  return slept;
}

Status StepLoop::WakeUp(const std::vector<std::string>& tags) {
  const std::vector<std::string> known = {"weights", "kv_cache"};
  for (const std::string& tag : tags) {
    if (std::ranges::count(known, tag) == 0) {
      return Invalid("a tag must be \"weights\" or \"kv_cache\", not ", Quoted(tag), DidYouMean(tag, known));
    }
  }
  const auto wanted = [&tags](const char* tag) { return tags.empty() || std::ranges::count(tags, tag) > 0; };
  if (weights_.asleep() && wanted("weights")) {
    RETURN_IF_ERROR(executor_.Call(kWake, SleepingMemory::kWeights));
    weights_.Wake();
  }
  if (kv_cache_asleep_ && wanted("kv_cache")) {
    RETURN_IF_ERROR(executor_.Call(kWake, SleepingMemory::kKvCache));
    kv_cache_asleep_ = false;
  }
  return OkStatus();
}

void StepLoop::FinishSteps() {
  while (scheduler_.steps_in_flight() > 0) scheduler_.Reconcile(executor_.Collect());
  Flush();
}

void StepLoop::HoldAdmission(bool hold) {
  admission_holds_ += hold ? 1 : -1;
  MOIETY_CHECK(admission_holds_ >= 0);
}

void StepLoop::AdapterChanged(const std::string& name, RunningPolicy running) {
  scheduler_.AdapterChanged(name, running);
}

void StepLoop::BeginOverwrite(BaseCoverage push) {
  FinishSteps();
  weights_.BeginOverwrite(push);
}

void StepLoop::CommitBase(BaseCoverage push, int64_t version, RunningPolicy running) {
  weights_.Commit(push);
  BaseChanged(version, running);
}

void StepLoop::FailOverwrite(const Status& cause) {
  weights_.FailOverwrite(cause);
  scheduler_.FailAll(weights_.refusal());
  scheduler_.DropCache();
}

void StepLoop::BaseChanged(int64_t version, RunningPolicy running) { scheduler_.BaseChanged(version, running); }

}  // namespace moiety
