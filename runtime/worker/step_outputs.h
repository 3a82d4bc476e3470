// The buffers that a step writes its results to: sampled tokens, prompt scores and routed experts. There is one set on
// the device, and one in host memory for each step in flight.
#pragma once

#include <vector>

#include "kernels/arena.h"
#include "runtime/engine/step_plan.h"
#include "runtime/options/options.h"

namespace moiety {

// How much of the outputs a step fills.
struct OutputShape {
  std::vector<int32_t> sampled;  // For each sequence that samples, its first column of StepOutputs::samples.
  int64_t scored_rows = 0;
  int64_t top_logprobs = 0;
  int64_t route_rows = 0;
  bool counted = false;               // With drafting, a sequence may get several tokens, so the counts are filled in.
  std::vector<int32_t> alternatives;  // For each sequence that samples, how many it asked for.
};

struct StepOutputs {
  // One matrix, so that it takes one copy, with a column for each sample row (see InputLayout). Its rows are counts(),
  // tokens() and logprobs().
  View samples;
  // [sample rows, kMaxTopLogprobs]: the alternatives to the sampled tokens.
  View alternative_tokens;
  View alternative_logprobs;
  View scores;
  View top_tokens;
  View top_logprobs;
  View routes;

  void Plan(const EngineLimits& limits, Arena& arena);
  // With drafts, at each sequence's first sample row: how many tokens it got.
  int32_t* counts() const { return samples.as<int32_t>(); }
  int32_t* tokens() const { return samples.Rows(1, 1).as<int32_t>(); }
  float* logprobs() const { return samples.Rows(2, 1).as<float>(); }

  // Queues copies of the parts that the step filled, from the device to `host`.
  void CopyTo(const StepOutputs& host, const OutputShape& shape, Device& device) const;
  // Reads a host copy, once those copies are done.
  GroupResult Read(const OutputShape& shape) const;
};

}  // namespace moiety
