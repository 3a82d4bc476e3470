// Arguments of sampling and scoring.
#pragma once

#include <cstdint>

#include "core/view.h"

namespace moiety {

enum class LogprobsMode : int32_t {
  kProcessed,    // After the penalty, temperature and truncation.
  kTemperature,  // The model's logits over the temperature, and nothing else.
  kRaw,          // The model's own. Every mode means this at temperature 0.
};

// The steps, in order: the repetition penalty (a seen token's logit is divided if positive, else multiplied);
// temperature; top-k; top-p over what top-k left; min-p. A cut keeps every token that ties with the last one kept.
struct SamplingParams {
  uint64_t seed = 0;
  float temperature = 1;  // 0 takes the best token, ties to the lower id.
  float top_p = 1;
  float min_p = 0;
  float repetition_penalty = 1;
  int32_t top_k = 0;  // 0 is off.
  LogprobsMode logprobs_mode = LogprobsMode::kProcessed;
};

struct SampleRow {
  SamplingParams params;
  int32_t sequence = -1;  // -1 marks padding, for which nothing is written.
  int32_t position = 0;   // Of the token to be drawn. With the seed, it fixes the noise.
};

// The token of a row whose logits hold NaN or +inf, or nothing above -inf.
inline constexpr int32_t kNoToken = -1;

// Draws argmax(processed logit + GumbelNoise(...)) over the kept tokens. Equal inputs give equal bits on every rank.
struct SampleArgs {
  View logits;                      // F32 [rows, vocabulary]. May be overwritten.
  const SampleRow* rows = nullptr;  // Device.
  View seen;  // I32 [sequences, ceil(vocabulary / 32)] bit sets. A row with a penalty reads its own and adds its token.
  int32_t* last_tokens = nullptr;  // Out, device: [sequences].
  int32_t* tokens = nullptr;       // Out, device: [rows].
  float* logprobs = nullptr;       // Out, device: [rows].
};

inline constexpr int kMaxTopLogprobs = 20;

// The model's own log-probabilities of given tokens, and of the likeliest ones.
struct ScoreArgs {
  View logits;                       // F32 [rows, vocabulary]
  const int32_t* targets = nullptr;  // Device: [rows].
  float* logprobs = nullptr;         // Out, device: [rows].
  View top_tokens;                   // Out: dense I32 [rows, n], best first, ties to the lower id. n may be 0.
  View top_logprobs;                 // Out: dense F32 [rows, n].
};

}  // namespace moiety
