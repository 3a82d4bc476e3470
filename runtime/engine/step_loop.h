// The state of rank 0's step thread: the scheduler, the executor, and every reason not to run a step.
#pragma once

#include <functional>
#include <string>
#include <vector>

#include "runtime/engine/engine.h"
#include "runtime/engine/scheduler.h"

namespace moiety {

class StepLoop final : public StepContext {
 public:
  // `observer` sees each new status before any output that led to it is delivered.
  StepLoop(const EngineLimits& limits, bool prefix_caching, Executor& executor,
           std::function<void(EngineStatus)> observer, WeightsState weights = WeightsState());

  Scheduler& scheduler() { return scheduler_; }
  void AddSleepGuard(SleepGuard guard) { sleep_guards_.push_back(std::move(guard)); }
  void AddSleepHook(SleepHook hook) { sleep_hooks_.push_back(std::move(hook)); }

  // Launches a step, collects one, or both. Returns false if there was nothing to do.
  bool Advance();
  // Publishes the status, then delivers the outputs that are ready.
  void Flush();

  // Why a new request would be refused.
  Status Refusal() const;
  void SetPaused(bool paused);
  // These take the arguments of the API's Sleep and WakeUp.
  Status Sleep(int level);
  Status WakeUp(const std::vector<std::string>& tags);

  Executor& executor() override { return executor_; }
  int64_t steps() const override { return scheduler_.counters().steps; }
  void FinishSteps() override;
  bool stepping() const override { return !paused_ && !kv_cache_asleep_ && weights_.usable(); }
  void HoldAdmission(bool hold) override;
  bool drained() const override { return scheduler_.drained(); }
  void AdapterChanged(const std::string& name, RunningPolicy running) override;
  const WeightsState& weights() const override { return weights_; }
  int64_t base_version() const override { return scheduler_.base_version(); }
  uint64_t base_id() const override { return scheduler_.base_commit_id(); }
  void BeginOverwrite(BaseCoverage push) override;
  void CommitBase(BaseCoverage push, int64_t version, RunningPolicy running) override;
  void FailOverwrite(const Status& cause) override;
  void BaseChanged(int64_t version, RunningPolicy running) override;

 private:
  Scheduler scheduler_;
  Executor& executor_;
  std::function<void(EngineStatus)> observer_;
  WeightsState weights_;
  std::vector<SleepGuard> sleep_guards_;
  std::vector<SleepHook> sleep_hooks_;
  int admission_holds_ = 0;
  bool paused_ = false;
  int last_sleep_level_ = 0;
  bool kv_cache_asleep_ = false;
};

}  // namespace moiety
