#include "runtime/policy/base_sampler.h"

#include "core/log.h"
#include "runtime/engine/engine.h"
#include "runtime/sync/base_reading.h"
#include "runtime/worker/worker.h"

namespace moiety {
namespace {

constexpr BackgroundCommand<NoRequest, RankSample> kSampleBase{"sample base"};
constexpr StepCommand<NoRequest, RankSample> kSampleBaseBeforeSleep{"sample base before sleep"};

}  // namespace

void AddSampleCommands(Worker& worker) {
  const auto read = [&worker](NoRequest) {
    return ReadRankSample(worker.parameters(), SamplePlan(worker.parameters()), worker.backend().device());
  };
  worker.commands().Add(kSampleBase, read);
  worker.commands().Add(kSampleBaseBeforeSleep, [&worker, read](NoRequest request) -> StatusOr<RankSample> {
    RETURN_IF_ERROR(worker.backend().device().Synchronize());  // An expert move may still be in the queue.
    return read(request);
  });
}

BaseSampler::BaseSampler(const PushContext& context) : context_(context), plan_(context.parameters) {
  context.engine.AddSleepHook([this](SleepLevel level) {
    if (level == SleepLevel::kMoveWeightsToHost) SampleBeforeSleep();
  });
}

StatusOr<std::shared_ptr<const BaseSample>> BaseSampler::Current() {
  const std::lock_guard turn(sampling_);
  std::shared_ptr<const BaseSample> sample = Kept();
  if (sample != nullptr) return sample;
  const Status read = ReadBaseWeights(context_, [&](const BaseStatus& base) -> Status {
    ASSIGN_OR_RETURN(const std::vector<RankSample> ranks, context_.engine.executor().Run(kSampleBase));
    sample = Keep(base.id, ranks);
    return OkStatus();
  });
  if (!read.ok()) sample = Kept();  // A sleep may have come first, and taken the sample.
  if (sample == nullptr) return WithContext(read, "cannot compare the trainer's base weights with the engine's");
  return sample;
}

std::shared_ptr<const BaseSample> BaseSampler::Kept() const {
  const BaseStatus base = context_.engine.status().base;
  const std::lock_guard lock(mutex_);
  return base.whole && sample_ != nullptr && sample_->commit_id == base.id ? sample_ : nullptr;
}

std::shared_ptr<const BaseSample> BaseSampler::Keep(uint64_t commit_id, const std::vector<RankSample>& ranks) {
  auto sample = std::make_shared<BaseSample>(JoinRankSamples(plan_, ranks));
  sample->commit_id = commit_id;
  const std::lock_guard lock(mutex_);
  sample_ = std::move(sample);
  return sample_;
}

void BaseSampler::SampleBeforeSleep() {
  const StepContext& step = context_.engine.context();
  if (!step.weights().whole()) return;
  if (const std::lock_guard lock(mutex_); sample_ != nullptr && sample_->commit_id == step.base_id()) return;
  const StatusOr<std::vector<RankSample>> ranks = context_.engine.executor().Call(kSampleBaseBeforeSleep);
  if (ranks.ok()) {
    Keep(step.base_id(), *ranks);
  } else {
    LogWarning("a PEFT model cannot be pushed until the engine wakes: ", ranks.status().message());
  }
}

}  // namespace moiety
