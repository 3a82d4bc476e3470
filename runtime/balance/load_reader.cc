#include "runtime/balance/load_reader.h"

#include <algorithm>

#include "runtime/balance/commands.h"

namespace moiety {
namespace {

constexpr int64_t kMostStepsUnread = 256;  // So that the devices' 32-bit counts cannot overflow.

}  // namespace

LoadReader::LoadReader(Executor& executor, const Placement& shape, int64_t window_steps)
    : executor_(executor),
      counts_size_(shape.layers.size() * shape.experts),
      window_(shape.layers.size(), shape.experts, window_steps) {}

Status LoadReader::Update(int64_t steps, int64_t wanted_steps) {
  if (IsReady(reading_)) RETURN_IF_ERROR(FinishReading());
  if (reading_.valid()) return OkStatus();
  const bool wanted = steps >= wanted_steps && steps_read_ < wanted_steps;
  const bool due = steps - steps_read_ >= std::min(window_.steps_per_reading(), kMostStepsUnread);
  return wanted || due ? StartReading(steps) : OkStatus();
}

Status LoadReader::CatchUp(int64_t steps) {
  if (reading_.valid()) RETURN_IF_ERROR(FinishReading());
  if (steps == steps_read_) return OkStatus();
  RETURN_IF_ERROR(StartReading(steps));
  return FinishReading();
}

Status LoadReader::StartReading(int64_t steps) {
  RETURN_IF_ERROR(executor_.Call(kCopyLoads));
  reading_ = executor_.Start(kFetchLoads);
  reading_steps_ = steps;
  return OkStatus();
}

Status LoadReader::FinishReading() {
  ASSIGN_OR_RETURN(const std::vector<std::vector<int32_t>> by_rank, reading_.get());
  std::vector<int64_t> counts(counts_size_);
  for (const std::vector<int32_t>& theirs : by_rank) {
    for (size_t i = 0; i < std::min(theirs.size(), counts.size()); ++i) counts[i] += theirs[i];
  }
  window_.Add(std::move(counts), reading_steps_ - steps_read_);
  steps_read_ = reading_steps_;
  return OkStatus();
}

}  // namespace moiety
