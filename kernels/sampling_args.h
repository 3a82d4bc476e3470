// The arguments of Backend::Sample, which draws tokens from logits, and of Backend::Score, which rates given tokens.
#pragma once

#include <cstdint>

#include "core/view.h"
#include "kernels/noise.h"

namespace moiety {

// Which distribution the log-probability of a sampled token is taken from.
enum class LogprobsMode : int32_t {
  kProcessed,    // After the penalty, temperature and truncation.
  kTemperature,  // The model's logits over the temperature, and nothing else.
  kRaw,          // The model's own. Every mode means this at temperature 0.
};

// Sampling applies, in order: the repetition penalty (a seen token's logit is divided if positive, else multiplied);
// temperature; top-k; top-p over what top-k left; min-p. Each keeps every token that ties with the last one kept.
struct SamplingParams {
  uint64_t seed = 0;      // See SeedAfter.
  float temperature = 1;  // 0 takes the best token, ties to the lower id.
  float top_p = 1;
  float min_p = 0;
  float repetition_penalty = 1;
  int32_t top_k = 0;  // 0 is off.
  LogprobsMode logprobs_mode = LogprobsMode::kProcessed;

  // Whether the sampler reads the sequence's row of SampleArgs::seen.
  bool needs_seen_tokens() const { return repetition_penalty != 1; }
};

// How to sample one row of logits.
struct SampleRow {
  SamplingParams params;
  int32_t sequence = -1;  // The sequence index. -1 marks padding, for which nothing is written.
  int32_t position = 0;   // Of the token to be drawn. With the seed, it fixes the noise.
  // Nonzero if the seed has yet to take in the token before `position`, because the host did not know that token.
  int32_t seed_lacks_last_token = 0;
};

// The row, with a seed that has taken in every token before its position. The row must not be padding.
MOIETY_HOST_DEVICE inline SampleRow WithCompleteSeed(SampleRow row, const int32_t* last_tokens) {
  if (row.seed_lacks_last_token != 0) {
    row.params.seed = SeedAfter(row.params.seed, row.position - 1, last_tokens[row.sequence]);
  }
  return row;
}

// The token of a row whose logits hold NaN or +inf, or nothing above -inf.
inline constexpr int32_t kNoToken = -1;

// Draws argmax(processed logit + GumbelNoise(...)) over the kept tokens. Equal inputs give equal bits on every rank.
struct SampleArgs {
  View logits;                      // F32 [rows, vocabulary]. May be overwritten.
  const SampleRow* rows = nullptr;  // Device.
  View seen;  // I32 [sequences, ceil(vocabulary / 32)] bit sets. A row with a penalty reads its own and adds its token.
  int32_t* last_tokens = nullptr;  // In and out, device: [sequences], the token that each sampled last.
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
