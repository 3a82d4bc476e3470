// The step thread's state: the scheduler, the executor, and every reason not to step.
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
           std::function<void(EngineStatus)> observer);

  Scheduler& scheduler() { return scheduler_; }
  void AddSleepGuard(SleepGuard guard) { sleep_guards_.push_back(std::move(guard)); }

  // Launches a step, collects one, or both. False if there was nothing to do.
  bool Advance();
  void Flush();

  // Why a new request would be refused.
  Status Refusal() const;
  void SetPaused(bool paused);
  Status Sleep(int level);
  Status WakeUp(const std::vector<std::string>& tags);

  Executor& executor() override { return executor_; }
  int64_t steps() const override { return scheduler_.counters().steps; }
  void Settle() override;
  void AdapterChanged(const std::string& name, RunningPolicy running) override;
  void BaseChanged(int64_t version, RunningPolicy running) override;
  int64_t base_version() const override { return scheduler_.base_version(); }
  void HoldAdmission(bool hold) override;
  bool drained() const override { return scheduler_.drained(); }
  void SuspendSteps(bool suspend) override;
  bool stepping() const override;
  void RefuseGeneration(const std::string& reason) override;
  void AllowGeneration() override { refusal_.clear(); }
  bool generation_refused() const override { return !refusal_.empty(); }
  bool weights_asleep() const override { return weights_asleep_; }

 private:
  Status Wake(const std::string& tag, bool& asleep);

  Scheduler scheduler_;
  Executor& executor_;
  std::function<void(EngineStatus)> observer_;
  std::vector<SleepGuard> sleep_guards_;
  int admission_holds_ = 0;
  int suspensions_ = 0;
  bool paused_ = false;
  int sleep_level_ = 0;  // Of the last sleep.
  bool weights_asleep_ = false;
  bool kv_cache_asleep_ = false;
  std::string refusal_;
};

}  // namespace moiety
