// The steps of sampling and scoring on the CPU, for one row of logits: a whole one, or one rank's shard of it.
#pragma once

#include <span>

#include "kernels/cpu/work.h"
#include "kernels/token_ranking.h"

namespace moiety::cpu {

inline constexpr int64_t kCostPerToken = 32;

struct LogitRow {
  std::span<const float> logits;
  int32_t first_token = 0;

  LogitRow(const View& matrix, int64_t row, int32_t first)
      : logits(RowOf(matrix, row), static_cast<size_t>(matrix.cols)), first_token(first) {}

  bool Has(int32_t token) const { return token >= first_token && token - first_token < std::ssize(logits); }
  float operator[](int32_t token) const { return logits[token - first_token]; }
  // A NaN may be either skipped or returned.
  float Max() const;
};

// The logits after the row's biases and penalties: a copy in `memory` if it has any, and otherwise `row` itself.
LogitRow Adjusted(LogitRow row, const SampleRow& request, const SampleArgs& args, Scratch& memory);

// Fills `best` with the likeliest tokens, best first. Places beyond the row's length get no token.
void FindLikeliest(const LogitRow& row, std::span<RankedToken> best);

// exp((logit - top) * scale) for each logit of a row, stored in `memory`. No logit may exceed `top`.
struct Softmax {
  Softmax(const LogitRow& logits, float top_logit, float logit_scale, Scratch& memory);

  // NaN and +inf make the total NaN, and so does a `top` of -inf.
  bool valid() const { return !std::isnan(total); }
  float Exponent(float logit) const { return (logit - top) * scale; }
  // Whether truncation keeps the row's ith logit, if it needs the weight `least`.
  bool Keeps(int64_t i, float least) const {
    return row.logits[i] >= least_logit && (weights[i] >= least || row.logits[i] >= top);
  }
  // Only for a row that has the whole vocabulary.
  float Logprob(int32_t token) const {
    return Keeps(token, least_weight) ? Exponent(row[token]) - log_total : -HUGE_VALF;
  }

  // Returns the kept token whose Exponent plus Gumbel noise is largest, which is a sample from their softmax, or
  // kNoToken if none is kept. `total` becomes that of the kept tokens.
  int32_t Draw(uint64_t noise_key);

  LogitRow row;
  float top;
  float scale;
  float* weights;
  float total;
  float log_total = std::log(total);
  float least_logit = -HUGE_VALF;
  float least_weight = 0;  // The weights are relative to the best token's, so min-p is a bound on them.
};

}  // namespace moiety::cpu
