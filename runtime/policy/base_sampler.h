// Takes the sample of the base weights from all ranks, at most once for each commit of base weights.
#pragma once

#include <memory>
#include <mutex>
#include <vector>

#include "runtime/policy/base_sample.h"
#include "runtime/sync/push_context.h"

namespace moiety {

class Worker;

// On every rank, before its worker leads or follows.
void AddSampleCommands(Worker& worker);

// On rank 0. The sample is taken when it is first asked for, or else before the weights go to sleep, since a trainer
// that shares the engine's GPU may push its adapter while the engine sleeps.
class BaseSampler {
 public:
  // On the main thread, before Engine::Run.
  explicit BaseSampler(const PushContext& context);

  const ParameterTable& table() const { return context_.parameters; }
  const SamplePlan& plan() const { return plan_; }
  // Fails if the weights are discarded or half written. For any thread but the step thread.
  StatusOr<std::shared_ptr<const BaseSample>> Current();

 private:
  // Null unless the kept sample is of the engine's present weights.
  std::shared_ptr<const BaseSample> Kept() const;
  std::shared_ptr<const BaseSample> Keep(uint64_t commit_id, const std::vector<RankSample>& ranks);
  void SampleBeforeSleep();

  const PushContext& context_;
  const SamplePlan plan_;
  std::mutex sampling_;       // Trainer ranks ask at the same time, and wait here for one sample.
  mutable std::mutex mutex_;  // Guards `sample_`. The step thread takes it too.
  std::shared_ptr<const BaseSample> sample_;
};

}  // namespace moiety
