#include "tests/kernels/sampling_reference.h"

#include <algorithm>
#include <cmath>

#include "kernels/noise.h"

namespace moiety::testing {
namespace {

Row Adjusted(Row logits, const SampleRow& row, const TokenHistory& history) {
  const SamplingParams& params = row.params;
  for (int i = 0; i < params.biases + params.bans; ++i) {
    if (i < params.biases || row.position < params.banned_until)
      logits[history.biases[i].token] += history.biases[i].bias;
  }
  for (size_t t = 0; t < logits.size(); ++t) {
    if (history.seen[t]) logits[t] *= logits[t] > 0 ? 1.0 / params.repetition_penalty : params.repetition_penalty;
    if (history.counts[t] > 0) logits[t] -= params.presence_penalty + params.frequency_penalty * history.counts[t];
  }
  return logits;
}

}  // namespace

Tensor RandomLogits(Rig& rig, int rows, int vocabulary, bool ties, Layout layout, double step) {
  Tensor logits(rig.device(), DType::kF32, rows, vocabulary, layout);
  for (int r = 0; r < rows; ++r) {
    for (int t = 0; t < vocabulary; ++t) {
      const double value = 2 * (rig.Noise() + rig.Noise() + rig.Noise());
      logits.Set(r, t, t % 11 == 7 ? -HUGE_VAL : ties ? std::round(value / step) * step : value);
    }
  }
  logits.Upload();
  return logits;
}

Row LogSoftmax(Row logits) {
  const double top = *std::max_element(logits.begin(), logits.end());
  double total = 0;
  for (const double logit : logits) total += std::exp(logit - top);
  const double normaliser = top + std::log(total);
  for (double& logit : logits) logit -= normaliser;
  return logits;
}

Row Divided(Row logits, double divisor) {
  for (double& logit : logits) logit /= divisor;
  return logits;
}

Row Truncate(Row logits, const SamplingParams& params, double slack) {
  const auto cut_below = [&](double least) {
    for (double& logit : logits) logit = logit < least ? -HUGE_VAL : logit;
    logits = LogSoftmax(logits);
  };
  const auto sorted = [&] {
    Row best_first = logits;
    std::sort(best_first.rbegin(), best_first.rend());
    return best_first;
  };
  cut_below(params.top_k > 0 && params.top_k < std::ssize(logits) ? sorted()[params.top_k - 1] : -HUGE_VAL);
  if (params.top_p < 1) {
    double mass = 0;
    for (const double logprob : sorted()) {
      mass += std::exp(logprob);
      if (mass < params.top_p + slack) continue;
      cut_below(logprob);
      break;
    }
  }
  if (params.min_p > 0 && params.min_p <= 1) {
    const double top = *std::max_element(logits.begin(), logits.end());
    cut_below(std::min(top, top + std::log(params.min_p) - slack));
  }
  return logits;
}

std::vector<int32_t> Best(const Row& values, int count) {
  std::vector<int32_t> order = Iota(static_cast<int>(values.size()));
  std::partial_sort(order.begin(), order.begin() + count, order.end(),
                    [&](int a, int b) { return values[a] != values[b] ? values[a] > values[b] : a < b; });
  order.resize(count);
  return order;
}

Draw ReferenceDraw(const Row& logits, const SampleRow& row, const TokenHistory& history, double slack) {
  const SamplingParams& params = row.params;
  const Row adjusted = Adjusted(logits, row, history);
  if (params.temperature == 0) return {Best(adjusted, 1)[0], LogSoftmax(logits), logits};

  const Row processed = Truncate(Divided(adjusted, params.temperature), params, slack);
  Row noisy = processed;
  for (int t = 0; t < std::ssize(noisy); ++t) noisy[t] += GumbelNoise(NoiseKey(params.seed, row.position), t);
  const int token = Best(noisy, 1)[0];
  if (params.logprobs_mode == LogprobsMode::kProcessed) return {token, processed, adjusted};
  return {token, LogSoftmax(Divided(logits, params.logprobs_mode == LogprobsMode::kRaw ? 1 : params.temperature)),
          logits};
}

}  // namespace moiety::testing
