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
  std::vector<int32_t> sampled;  // For each sequence that samples, its column of StepOutputs::samples.
  int64_t scored_rows = 0;
  int64_t top_logprobs = 0;
  int64_t route_rows = 0;
  bool counted = false;               // With drafting, a sequence may get several tokens, so the counts are filled in.
  std::vector<int32_t> alternatives;  // For each sequence that samples, how many it asked for.
};

struct StepOutputs {
  // One matrix, so that it takes one copy, with a column for each sampling sequence. Row 0 holds how many tokens the
  // sequence got (only with drafting). Then each round of sampling has a row of tokens and one of log-probabilities.
  View samples;
  // [rounds * columns of `samples`, kMaxTopLogprobs]: the alternatives to the sampled tokens.
  View alternative_tokens;
  View alternative_logprobs;
  View scores;
  View top_tokens;
  View top_logprobs;
  View routes;

  void Plan(const EngineLimits& limits, Arena& arena);
  int32_t* counts() const { return samples.as<int32_t>(); }
  int32_t* tokens(int round) const { return samples.Rows(1 + 2 * round, 1).as<int32_t>(); }
  float* logprobs(int round) const { return samples.Rows(2 + 2 * round, 1).as<float>(); }
  // One round's part of `alternative_tokens` or `alternative_logprobs`.
  View OfRound(const View& alternatives, int round) const {
    return alternatives.Rows(round * samples.cols, samples.cols);
  }

  // Queues copies of the parts that the step filled, from the device to `host`.
  void CopyTo(const StepOutputs& host, const OutputShape& shape, Device& device) const;
  // Reads a host copy, once those copies are done.
  GroupResult Read(const OutputShape& shape) const;
};

}  // namespace moiety
