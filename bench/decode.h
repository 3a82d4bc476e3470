// Measures decode speed through the real scheduler and sampler.
#pragma once

#include <string>
#include <vector>

#include "bench/output_check.h"
#include "runtime/engine/engine.h"

namespace moiety {

struct DecodeWorkload {
  int batch_size = 1;
  int input_len = 0;
  int output_len = 0;
  std::vector<std::string> adapters;  // Requests take turns among them; "" is the base model.
  // The experts are counted in an untimed run of this many tokens, or of `output_len` if it is 0. A shorter run saves
  // time, and makes `distinct_experts` that of the first steps only.
  int routed_len = 0;
};

// Means over the steps in which the whole batch decodes.
struct DecodeFigures {
  double step_seconds = 0;
  double context_tokens = 0;    // Over the batch.
  double distinct_experts = 0;  // In a layer.
  double prefill_tokens_per_second = 0;
  LogprobGaps gaps;
};

// Runs the workload, and fails unless its outputs pass CheckOutputs. It waits for the engine, so it is not for the step
// thread.
StatusOr<DecodeFigures> MeasureDecode(Engine& engine, const DecodeWorkload& workload);

}  // namespace moiety
