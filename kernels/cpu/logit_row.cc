#include "kernels/cpu/logit_row.h"

#include <algorithm>
#include <bit>

#include "kernels/cpu/simd.h"
#include "kernels/noise.h"

namespace moiety::cpu {
namespace {

void ApplyRepetitionPenalty(const uint32_t* seen, float penalty, int32_t first_token, std::span<float> logits) {
  for (int32_t word = first_token / 32; word * int64_t{32} < first_token + std::ssize(logits); ++word) {
    for (uint32_t bits = seen[word]; bits != 0; bits &= bits - 1) {
      const int32_t i = word * 32 + std::countr_zero(bits) - first_token;
      if (i < 0 || i >= std::ssize(logits) || !std::isfinite(logits[i])) continue;
      logits[i] = std::clamp(logits[i] > 0 ? logits[i] / penalty : logits[i] * penalty, -FLT_MAX, FLT_MAX);
    }
  }
}

}  // namespace

float LogitRow::Max() const { return Largest(logits.data(), std::ssize(logits)); }

LogitRow Adjusted(LogitRow row, const SampleRow& request, const SampleArgs& args, Scratch& memory) {
  const SamplingParams& params = request.params;
  const int biases = params.BiasesAt(request.position);
  if (biases == 0 && !params.needs_seen_tokens() && !params.needs_counts()) return row;
  const std::span<float> out(memory.Matrix(1, std::ssize(row.logits)).as<float>(), row.logits.size());
  std::ranges::copy(row.logits, out.begin());
  row.logits = out;
  for (int i = 0; i < biases; ++i) {
    const TokenBias entry = WordRow<TokenBias>(args.biases, request.table_row())[i];
    if (row.Has(entry.token)) out[entry.token - row.first_token] = Shifted(row[entry.token], entry.bias);
  }
  if (params.needs_seen_tokens()) {
    ApplyRepetitionPenalty(RowOf<uint32_t>(args.seen, request.sequence), params.repetition_penalty, row.first_token,
                           out);
  }
  if (params.needs_counts()) {
    const int32_t* counts = args.counts[request.table_row()] + row.first_token;
    for (size_t i = 0; i < out.size(); ++i) {
      out[i] = AfterCountPenalties(out[i], counts[i], params.presence_penalty, params.frequency_penalty);
    }
  }
  return row;
}

void FindLikeliest(const LogitRow& row, std::span<RankedToken> best) {
  if (best.empty()) return;
  std::ranges::fill(best, RankedToken{});
  for (int32_t i = 0; i < std::ssize(row.logits); ++i) {
    // NaN counts as -inf, so the results are real token ids even for such a row.
    const RankedToken next = {std::max(-HUGE_VALF, row.logits[i]), row.first_token + i};
    if (!next.Beats(best.back())) continue;
    size_t place = best.size() - 1;
    for (; place > 0 && next.Beats(best[place - 1]); --place) best[place] = best[place - 1];
    best[place] = next;
  }
}

Softmax::Softmax(const LogitRow& logits, float top_logit, float logit_scale, Scratch& memory)
    : row(logits),
      top(top_logit),
      scale(logit_scale),
      weights(memory.Matrix(1, std::ssize(row.logits)).as<float>()),
      total(Exponentials(row.logits.data(), std::ssize(row.logits), top, scale, weights)) {}

int32_t Softmax::Draw(uint64_t noise_key) {
  const float least = std::max(least_weight, FLT_MIN);  // A token of weight 0 can never win.
  int32_t winner = kNoToken;
  float best = -HUGE_VALF;
  float bound = HUGE_VALF;
  double mass = 0;
  for (int32_t i = 0; i < std::ssize(row.logits); ++i) {
    if (!Keeps(i, least)) continue;
    mass += weights[i];
    const int32_t token = row.first_token + i;
    // The noise is at most -log(u), for the token's uniform number u. So a token can beat `best` only if u < weight *
    // exp(-best), which rules out nearly all of them without taking a logarithm.
    const float uniform = static_cast<float>(static_cast<int64_t>(RandomBits(noise_key, token) >> 1)) * 0x1p-63F;
    if (uniform > weights[i] * bound) continue;
    const float noisy = Exponent(row.logits[i]) + GumbelNoise(noise_key, token);
    if (noisy <= best) continue;
    winner = token;
    best = noisy;
    bound = 1.01F * std::exp(-best);
  }
  total = static_cast<float>(mass);
  log_total = static_cast<float>(std::log(mass));
  return winner;
}

}  // namespace moiety::cpu
