// What a step leaves behind, on the device or in a host copy.
#pragma once

#include <vector>

#include "kernels/arena.h"
#include "runtime/engine/options.h"
#include "runtime/engine/step_plan.h"

namespace moiety {

// How much of the outputs a step fills.
struct OutputShape {
  std::vector<int32_t> sampled;  // For each sampling sequence, its place among the samples.
  int64_t scored_rows = 0;
  int64_t top_logprobs = 0;
  int64_t route_rows = 0;
};

struct StepOutputs {
  View samples;  // [2, sequences]: tokens, then log-probabilities, together so that one copy takes both.
  View scores;
  View top_tokens;
  View top_logprobs;
  View routes;

  void Plan(const EngineLimits& limits, Arena& arena);
  int32_t* tokens() const { return samples.as<int32_t>(); }
  float* logprobs() const { return samples.Rows(1, 1).as<float>(); }

  // Queues copies of the filled parts.
  void CopyTo(const StepOutputs& host, const OutputShape& shape, Device& device) const;
  // For a host copy.
  GroupResult Read(const OutputShape& shape) const;
};

}  // namespace moiety
