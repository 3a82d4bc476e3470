// The arguments of Backend::Sample, which draws tokens from logits, and of Backend::Score, which rates given tokens.
#pragma once

#include <cfloat>
#include <cmath>
#include <cstdint>

#include "core/view.h"
#include "kernels/noise.h"

namespace moiety {

// Which distribution the log-probability of a sampled token is taken from.
enum class LogprobsMode : int32_t {
  kProcessed,    // After the biases, penalties, temperature and truncation.
  kTemperature,  // The model's logits over the temperature, and nothing else.
  kRaw,          // The model's own. Every mode means this at temperature 0.
};

// Sampling applies, in order: the biases and bans; the repetition penalty (a seen token's logit is divided if positive,
// else multiplied); the presence and frequency penalties; temperature; top-k; top-p over what top-k left; min-p. Each
// of the last three keeps every token that ties with the last one kept.
struct SamplingParams {
  uint64_t seed = 0;      // See SeedAfter.
  float temperature = 1;  // 0 takes the best token, ties to the lower id.
  float top_p = 1;
  float min_p = 0;
  float repetition_penalty = 1;
  int32_t top_k = 0;  // 0 is off.
  LogprobsMode logprobs_mode = LogprobsMode::kProcessed;
  int32_t alternatives = 0;  // How many of the likeliest tokens to report, under `logprobs_mode`.
  float presence_penalty = 0;
  float frequency_penalty = 0;
  // The sequence's row of SampleArgs::biases holds this many biases, and then this many bans.
  int32_t biases = 0;
  int32_t bans = 0;
  int32_t banned_until = 0;  // The bans apply to tokens at positions before this one.

  // What the logits are multiplied by for the draw, and for the log-probabilities.
  MOIETY_HOST_DEVICE float scale() const { return fminf(1.0F / temperature, FLT_MAX); }
  MOIETY_HOST_DEVICE float reported_scale() const {
    return temperature == 0 || logprobs_mode == LogprobsMode::kRaw ? 1.0F : scale();
  }
  // Whether the log-probabilities are those of the distribution that is drawn from, and not of the model's logits.
  MOIETY_HOST_DEVICE bool reports_processed() const {
    return temperature != 0 && logprobs_mode == LogprobsMode::kProcessed;
  }
  // Whether the sampler reads the sequence's row of SampleArgs::seen.
  MOIETY_HOST_DEVICE bool needs_seen_tokens() const { return repetition_penalty != 1; }
  // Whether it reads the sequence's row of SampleArgs::counts.
  MOIETY_HOST_DEVICE bool needs_counts() const { return presence_penalty != 0 || frequency_penalty != 0; }
  // How many entries of the sequence's row of SampleArgs::biases apply at `position`.
  MOIETY_HOST_DEVICE int32_t BiasesAt(int32_t position) const { return biases + (position < banned_until ? bans : 0); }
};

// A number to add to a token's logit. A ban is a bias of -inf.
struct TokenBias {
  int32_t token = 0;
  float bias = 0;
};

// logit + change. Where both are finite, so is the result.
MOIETY_HOST_DEVICE inline float Shifted(float logit, float change) {
  const bool finite = fabsf(logit) <= FLT_MAX && fabsf(change) <= FLT_MAX;
  return finite ? fminf(fmaxf(logit + change, -FLT_MAX), FLT_MAX) : logit + change;
}

// The logit of a token that the sample has generated `count` times, after the presence and frequency penalties.
MOIETY_HOST_DEVICE inline float AfterCountPenalties(float logit, int32_t count, float presence, float frequency) {
  return count == 0 ? logit : Shifted(logit, -fmaf(frequency, static_cast<float>(count), presence));
}

// How to sample one row of logits.
struct SampleRow {
  SamplingParams params;
  int32_t sequence = -1;  // The sequence index. -1 marks padding, for which nothing is written.
  int32_t position = 0;   // Of the token to be drawn. With the seed, it fixes the noise.
  // Nonzero if the seed has yet to take in the token before `position`, because the host did not know that token.
  int32_t seed_lacks_last_token = 0;
  // For a draft: the sequence whose biases and counts apply. A draft adds nothing to the counts, and has no
  // alternatives.
  int32_t draft_of = -1;

  MOIETY_HOST_DEVICE bool is_draft() const { return draft_of >= 0; }
  MOIETY_HOST_DEVICE int32_t alternatives() const { return is_draft() ? 0 : params.alternatives; }
  // Its row of SampleArgs::biases and SampleArgs::counts.
  MOIETY_HOST_DEVICE int32_t table_row() const { return is_draft() ? draft_of : sequence; }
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

  // The rest are touched only for rows whose params ask for them.
  View biases;  // I32 [sequences, 2 * n], which holds n TokenBias for each.
  // Device: [sequences] addresses of [vocabulary] counts, how often each token was generated. A row adds its token.
  int32_t* const* counts = nullptr;
  // Out: I32 and F32 [rows, at least `alternatives`]. Tokens are ranked by their logits before truncation, with ties
  // going to the lower id, and one that truncation removed has the log-probability -inf.
  View top_tokens;
  View top_logprobs;
};

// Row `index` of a matrix of 32-bit elements.
template <typename T>
MOIETY_HOST_DEVICE T* WordRow(const View& matrix, int64_t index) {
  return reinterpret_cast<T*>(static_cast<int32_t*>(matrix.data) + index * matrix.stride);
}

// Writes the result of `row`, and enters its token in the sequence's tables.
MOIETY_HOST_DEVICE inline void RecordToken(const SampleArgs& args, int64_t row, const SampleRow& request, int32_t token,
                                           float logprob) {
  args.tokens[row] = args.last_tokens[request.sequence] = token;
  args.logprobs[row] = logprob;
  if (token == kNoToken) return;
  if (request.params.needs_seen_tokens())
    WordRow<uint32_t>(args.seen, request.sequence)[token / 32] |= 1U << token % 32;
  if (request.params.needs_counts() && !request.is_draft()) ++args.counts[request.sequence][token];
}

inline constexpr int kMaxTopLogprobs = 128;

// The model's own log-probabilities of given tokens, and of the likeliest ones.
struct ScoreArgs {
  View logits;                       // F32 [rows, vocabulary]
  const int32_t* targets = nullptr;  // Device: [rows].
  float* logprobs = nullptr;         // Out, device: [rows].
  View top_tokens;                   // Out: dense I32 [rows, n], best first, ties to the lower id. n may be 0.
  View top_logprobs;                 // Out: dense F32 [rows, n].
};

}  // namespace moiety
