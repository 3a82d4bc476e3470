// Cuts a group's results into the parts of its sequences, and adds them to what each will deliver.
#pragma once

#include <cstdint>
#include <span>

#include "runtime/engine/job.h"
#include "runtime/engine/step_plan.h"

namespace moiety {

struct SequenceResult {
  std::span<const int32_t> tokens;  // If the step sampled.
  std::span<const float> logprobs;
  std::span<const float> scores;
  int top_width = 0;  // May be more than the request asked for.
  std::span<const int32_t> top_tokens;
  std::span<const float> top_logprobs;
  std::span<const int32_t> routes;  // If any sequence of the step asked.
};

class StepReader {
 public:
  StepReader(const GroupPlan& plan, const GroupResult& result, int route_width);

  // For each of the plan's sequences, in order.
  SequenceResult Next(const SequenceStep& step);

 private:
  const GroupResult& result_;
  size_t top_width_;
  size_t route_width_;
  size_t rows_ = 0;
  size_t scored_ = 0;
  size_t sampled_ = 0;
  size_t tokens_ = 0;
};

// A recomputed row overwrites its score, and adds no route.
void RecordScores(Sequence& sequence, const SequenceStep& step, const SequenceResult& result);
void RecordRoutes(Sequence& sequence, const SequenceStep& step, const SequenceResult& result);
void RecordToken(Sequence& sequence, int32_t token, float logprob, const Versions& versions);

}  // namespace moiety
