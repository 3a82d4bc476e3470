// What a step leaves behind, on the device or in a host copy.
#pragma once

#include <vector>

#include "kernels/arena.h"
#include "runtime/engine/step_plan.h"
#include "runtime/options/options.h"

namespace moiety {

// How much of the outputs a step fills.
struct OutputShape {
  std::vector<int32_t> sampled;  // For each sampling sequence, its place among the samples.
  int64_t scored_rows = 0;
  int64_t top_logprobs = 0;
  int64_t route_rows = 0;
  bool counted = false;
};

struct StepOutputs {
  // A column for each sampling sequence, all in one matrix for one copy: how many rounds it sampled (only with
  // drafting), and then each round's token and log-probability.
  View samples;
  View scores;
  View top_tokens;
  View top_logprobs;
  View routes;

  void Plan(const EngineLimits& limits, Arena& arena);
  int32_t* counts() const { return samples.as<int32_t>(); }
  int32_t* tokens(int round) const { return samples.Rows(1 + 2 * round, 1).as<int32_t>(); }
  float* logprobs(int round) const { return samples.Rows(2 + 2 * round, 1).as<float>(); }

  // Queues copies of the filled parts.
  void CopyTo(const StepOutputs& host, const OutputShape& shape, Device& device) const;
  // For a host copy.
  GroupResult Read(const OutputShape& shape) const;
};

}  // namespace moiety
