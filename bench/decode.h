// Decode speed through the real scheduler and sampler, beside the bytes that its steps had to read.
#pragma once

#include <string>
#include <vector>

#include "runtime/engine/engine.h"

namespace moiety {

struct DecodeWorkload {
  int batch_size = 1;
  int input_len = 0;
  int output_len = 0;
  std::vector<std::string> adapters;  // Requests take turns among them; "" is the base model.
};

// Means over the steps in which the whole batch decodes.
struct DecodeFigures {
  double step_seconds = 0;
  double context_tokens = 0;    // Over the batch.
  double distinct_experts = 0;  // In a layer.
  double prefill_tokens_per_second = 0;
  // Between the timed log-probabilities and those that the same tokens get as a prompt.
  double mean_logprob_gap = 0;
};

// Not on the step thread. An error if the outputs do not check out.
StatusOr<DecodeFigures> MeasureDecode(Engine& engine, const DecodeWorkload& workload);

}  // namespace moiety
