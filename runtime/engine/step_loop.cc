#include "runtime/engine/step_loop.h"

#include <algorithm>

#include "core/text.h"

namespace moiety {

StepLoop::StepLoop(const EngineLimits& limits, bool prefix_caching, Executor& executor,
                   std::function<void(EngineStatus)> observer)
    : scheduler_(limits, prefix_caching), executor_(executor), observer_(std::move(observer)) {}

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
             .running = running,
             .waiting = scheduler_.unfinished_samples() - running,
             .used_pages = scheduler_.used_pages(),
             .base_version = base_version(),
             .paused = paused_,
             .weights_asleep = weights_asleep_,
             .kv_cache_asleep = kv_cache_asleep_,
             .refusal = std::string(Refusal().message())});
  for (Delivery& delivery : scheduler_.outbox()) (*delivery.sink)(std::move(delivery.output));
  scheduler_.outbox().clear();
}

Status StepLoop::Refusal() const {
  if (weights_asleep_ || kv_cache_asleep_) {
    return absl::FailedPreconditionError("the engine is asleep; call wake_up first");
  }
  return refusal_.empty() ? OkStatus() : absl::FailedPreconditionError(refusal_);
}

void StepLoop::SetPaused(bool paused) {
  paused_ = paused;
  if (paused) Settle();
}

Status StepLoop::Sleep(int level) {
  if (level != 1 && level != 2) return Invalid("the sleep level must be 1 or 2, not ", level);
  if (weights_asleep_ && kv_cache_asleep_ && level == sleep_level_) return OkStatus();
  if (weights_asleep_ || kv_cache_asleep_) {
    return absl::FailedPreconditionError(
        absl::StrCat("the engine has not fully woken from sleep at level ", sleep_level_, "; call wake_up first"));
  }
  Settle();
  // The first guard may prepare for the sleep, since no other can refuse after it.
  for (auto guard = sleep_guards_.rbegin(); guard != sleep_guards_.rend(); ++guard) {
    RETURN_IF_ERROR((*guard)(*this, level));
  }
  scheduler_.DropCache();
  if (level == 2) refusal_ = "sleep at level 2 discarded the weights; push all base weights before generating";
  sleep_level_ = level;
  weights_asleep_ = kv_cache_asleep_ = true;
  Status slept = executor_.Call("sleep", absl::StrCat(level)).status();
  // Some ranks may have succeeded.
  if (!slept.ok()) WakeUp({}).IgnoreError();
  return slept;
}

Status StepLoop::WakeUp(const std::vector<std::string>& tags) {
  const std::vector<std::string> known = {"weights", "kv_cache"};
  for (const std::string& tag : tags) {
    if (std::count(known.begin(), known.end(), tag) == 0) {
      return Invalid("a tag must be \"weights\" or \"kv_cache\", not ", Quoted(tag), DidYouMean(tag, known));
    }
  }
  for (const std::string& tag : tags.empty() ? known : tags) {
    RETURN_IF_ERROR(Wake(tag, tag == known[0] ? weights_asleep_ : kv_cache_asleep_));
  }
  return OkStatus();
}

void StepLoop::Settle() {
  while (scheduler_.steps_in_flight() > 0) scheduler_.Reconcile(executor_.Collect());
  Flush();
}

void StepLoop::AdapterChanged(const std::string& name, RunningPolicy running) {
  scheduler_.AdapterChanged(name, running);
}

void StepLoop::BaseChanged(int64_t version, RunningPolicy running) { scheduler_.BaseChanged(version, running); }

void StepLoop::HoldAdmission(bool hold) {
  admission_holds_ += hold ? 1 : -1;
  MOIETY_CHECK(admission_holds_ >= 0);
}

void StepLoop::SuspendSteps(bool suspend) {
  suspensions_ += suspend ? 1 : -1;
  MOIETY_CHECK(suspensions_ >= 0);
  if (suspend) Settle();
}

bool StepLoop::stepping() const {
  return !paused_ && suspensions_ == 0 && !weights_asleep_ && !kv_cache_asleep_ && refusal_.empty();
}

void StepLoop::RefuseGeneration(const std::string& reason) {
  refusal_ = reason;
  Settle();
  scheduler_.FailAll(absl::FailedPreconditionError(reason));
  scheduler_.DropCache();
  Flush();
}

Status StepLoop::Wake(const std::string& tag, bool& asleep) {
  if (!asleep) return OkStatus();
  RETURN_IF_ERROR(executor_.Call("wake", tag).status());
  asleep = false;
  return OkStatus();
}

}  // namespace moiety
