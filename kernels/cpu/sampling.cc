// Backend::Sample and Backend::Score on the CPU, with a task for each row of logits.
//
// Sampling sorts nothing. Top-k and top-p are turned into the least logit that they keep, and the token is drawn by the
// Gumbel-max trick: it is the kept token whose scaled logit plus Gumbel noise is largest.
#include <algorithm>
#include <bit>
#include <cfloat>
#include <cmath>
#include <functional>
#include <span>

#include "kernels/cpu/ops.h"
#include "kernels/cpu/simd.h"
#include "kernels/noise.h"

namespace moiety::cpu {
namespace {

constexpr int64_t kCostPerToken = 32;

// softmax(logits / temperature), unnormalised: the best token has weight 1. The weights are stored in `memory`.
struct Softmax {
  Softmax(std::span<const float> logits, float temperature, Scratch& memory)
      : top(Largest(logits.data(), std::ssize(logits))),
        scale(std::min(1 / temperature, FLT_MAX)),
        weights(memory.Matrix(1, std::ssize(logits)).as<float>()),
        total(Exponentials(logits.data(), std::ssize(logits), top, scale, weights)) {}

  // NaN, +inf and a row of -inf each make the total NaN.
  bool valid() const { return !std::isnan(total); }
  float Exponent(float logit) const { return (logit - top) * scale; }
  float Logprob(float logit) const { return Exponent(logit) - std::log(total); }

  float top;
  float scale;
  float* weights;
  float total;
};

struct Candidate {
  float logit;
  float weight;

  bool operator>(const Candidate& other) const { return logit > other.logit; }
};

double MassOf(std::span<const Candidate> candidates) {
  double mass = 0;
  for (const Candidate& candidate : candidates) mass += candidate.weight;
  return mass;
}

// The logit at which the weights, summed from the best token down, reach `mass`. Each round partitions the candidates
// at their median and keeps the half that holds the answer, which takes linear time in all.
float LogitReaching(std::span<Candidate> candidates, double mass) {
  while (candidates.size() > 1) {
    const size_t half = candidates.size() / 2;
    std::nth_element(candidates.begin(), candidates.begin() + half, candidates.end(), std::greater<>());
    const double better = MassOf(candidates.first(half));
    candidates = better >= mass ? candidates.first(half) : candidates.subspan(half);
    if (better < mass) mass -= better;
  }
  return candidates[0].logit;
}

// The least logit that top-k and top-p keep.
float LeastKept(std::span<const float> logits, const Softmax& softmax, const SamplingParams& params) {
  float least = -HUGE_VALF;
  if (params.top_k > 0 && params.top_k < std::ssize(logits)) {
    std::vector<float> best(params.top_k);
    std::partial_sort_copy(logits.begin(), logits.end(), best.begin(), best.end(), std::greater<>());
    least = best.back();
  }
  if (params.top_p >= 1) return least;
  thread_local std::vector<Candidate> candidates;
  candidates.clear();
  for (size_t t = 0; t < logits.size(); ++t) {
    if (logits[t] >= least && softmax.weights[t] > 0) candidates.push_back({logits[t], softmax.weights[t]});
  }
  return LogitReaching(candidates, params.top_p * MassOf(candidates));
}

// A softmax, renormalised over the tokens that truncation keeps.
struct Distribution {
  std::span<const float> logits;
  Softmax softmax;
  float log_mass = std::log(softmax.total);  // Of the kept tokens' weights.
  float least_logit = -HUGE_VALF;
  float least_weight = 0;  // The weights are relative to the best token's, so min-p is a bound on them.

  bool Keeps(int32_t t, float least) const {
    return logits[t] >= least_logit && (softmax.weights[t] >= least || logits[t] >= softmax.top);
  }
  float Logprob(int32_t t) const {
    return Keeps(t, least_weight) ? softmax.Exponent(logits[t]) - log_mass : -HUGE_VALF;
  }
};

// Truncates `kept`, and draws from it.
int32_t DrawToken(Distribution& kept, const SampleRow& row) {
  const std::span<const float> logits = kept.logits;
  const Softmax& softmax = kept.softmax;
  kept.least_logit = LeastKept(logits, softmax, row.params);
  kept.least_weight = row.params.min_p;
  const float least_weight = std::max(kept.least_weight, FLT_MIN);  // A token of weight 0 can never win.
  const uint64_t key = NoiseKey(row.params.seed, row.position);
  int32_t winner = kNoToken;
  float best = -HUGE_VALF;
  float bound = HUGE_VALF;
  double mass = 0;
  for (int32_t t = 0; t < std::ssize(logits); ++t) {
    if (!kept.Keeps(t, least_weight)) continue;
    mass += softmax.weights[t];
    // The noise is at most -log(u), for the token's uniform number u. So a token can beat `best` only if u < weight *
    // exp(-best), which rules out nearly all of them without taking a logarithm.
    if (static_cast<float>(static_cast<int64_t>(RandomBits(key, t) >> 1)) * 0x1p-63F > softmax.weights[t] * bound)
      continue;
    const float noisy = softmax.Exponent(logits[t]) + GumbelNoise(key, t);
    if (noisy <= best) continue;
    winner = t;
    best = noisy;
    bound = 1.01F * std::exp(-best);
  }
  kept.log_mass = static_cast<float>(std::log(mass));
  return winner;
}

void ApplyRepetitionPenalty(const uint32_t* seen, float penalty, std::span<float> logits) {
  for (size_t first = 0; first < logits.size(); first += 32) {
    for (uint32_t bits = seen[first / 32]; bits != 0; bits &= bits - 1) {
      const size_t t = first + std::countr_zero(bits);
      if (t >= logits.size() || !std::isfinite(logits[t])) continue;
      logits[t] = std::clamp(logits[t] > 0 ? logits[t] / penalty : logits[t] * penalty, -FLT_MAX, FLT_MAX);
    }
  }
}

// The logits after the row's biases and penalties: a copy in `memory` if it has any, and otherwise `logits` itself.
std::span<const float> Adjusted(std::span<const float> logits, const SampleRow& row, const SampleArgs& args,
                                Scratch& memory) {
  const SamplingParams& params = row.params;
  const int biases = params.BiasesAt(row.position);
  if (biases == 0 && !params.needs_seen_tokens() && !params.needs_counts()) return logits;
  const std::span<float> out(memory.Matrix(1, std::ssize(logits)).as<float>(), logits.size());
  std::ranges::copy(logits, out.begin());
  for (int i = 0; i < biases; ++i) {
    const TokenBias entry = args.biases.Rows(row.table_row(), 1).as<TokenBias>()[i];
    out[entry.token] = Shifted(out[entry.token], entry.bias);
  }
  if (params.needs_seen_tokens()) {
    ApplyRepetitionPenalty(RowOf<uint32_t>(args.seen, row.sequence), params.repetition_penalty, out);
  }
  if (params.needs_counts()) {
    const int32_t* counts = RowOf<int32_t>(args.counts, row.table_row());
    for (size_t t = 0; t < out.size(); ++t) {
      out[t] = AfterCountPenalties(out[t], counts[t], params.presence_penalty, params.frequency_penalty);
    }
  }
  return out;
}

// Fills `tokens` with the likeliest ones, best first, with ties going to the lower id.
void FindLikeliest(std::span<const float> logits, std::span<int32_t> tokens) {
  size_t count = 0;
  for (int32_t t = 0; !tokens.empty() && t < std::ssize(logits); ++t) {
    if (count == tokens.size() && !(logits[t] > logits[tokens.back()])) continue;
    count = std::min(count + 1, tokens.size());
    size_t place = count - 1;
    for (; place > 0 && logits[t] > logits[tokens[place - 1]]; --place) tokens[place] = tokens[place - 1];
    tokens[place] = t;
  }
  std::fill(tokens.begin() + count, tokens.end(), kNoToken);
}

std::span<const float> LogitsOf(const View& logits, int64_t row) {
  return {RowOf(logits, row), static_cast<size_t>(logits.cols)};
}

// Returns the token for row `r`, and writes its log-probability and alternatives.
int32_t SampleOne(const SampleArgs& args, int64_t r) {
  thread_local Scratch adjusted_memory;
  thread_local Scratch weight_memory;
  const SampleRow row = WithCompleteSeed(args.rows[r], args.last_tokens);
  const SamplingParams& params = row.params;
  const bool greedy = params.temperature == 0;
  const std::span<const float> logits = LogitsOf(args.logits, r);
  const std::span<const float> adjusted = Adjusted(logits, row, args, adjusted_memory);
  Distribution reported = {adjusted, Softmax(adjusted, greedy ? 1 : params.temperature, weight_memory)};
  if (!reported.softmax.valid()) {
    args.logprobs[r] = NAN;
    return kNoToken;
  }

  const int32_t token = greedy
                            ? static_cast<int32_t>(std::ranges::find(adjusted, reported.softmax.top) - adjusted.begin())
                            : DrawToken(reported, row);
  // The log-probabilities may be asked for under another distribution than the one that was sampled.
  if (greedy ? adjusted.data() != logits.data() : params.logprobs_mode != LogprobsMode::kProcessed) {
    const float temperature = greedy || params.logprobs_mode == LogprobsMode::kRaw ? 1 : params.temperature;
    reported = {logits, Softmax(logits, temperature, weight_memory)};
  }
  args.logprobs[r] = reported.Logprob(token);
  if (params.alternatives > 0 && !row.is_draft()) {
    const std::span<int32_t> best(RowOf<int32_t>(args.top_tokens, r), params.alternatives);
    FindLikeliest(reported.logits, best);
    std::ranges::transform(best, RowOf(args.top_logprobs, r), [&](int32_t t) { return reported.Logprob(t); });
  }
  return token;
}

}  // namespace

void Sample(const Threads& threads, const SampleArgs& args) {
  threads.For(args.logits.rows, kCostPerToken * args.logits.cols, [&](int64_t r) {
    const SampleRow& row = args.rows[r];
    if (row.sequence < 0) return;
    const int32_t token = SampleOne(args, r);
    args.tokens[r] = args.last_tokens[row.sequence] = token;
    if (token == kNoToken) return;
    if (row.params.needs_seen_tokens()) RowOf<uint32_t>(args.seen, row.sequence)[token / 32] |= 1U << (token % 32);
    if (row.params.needs_counts() && !row.is_draft()) ++RowOf<int32_t>(args.counts, row.sequence)[token];
  });
}

void Score(const Threads& threads, const ScoreArgs& args) {
  threads.For(args.logits.rows, kCostPerToken * args.logits.cols, [&](int64_t r) {
    thread_local Scratch memory;
    const std::span<const float> logits = LogitsOf(args.logits, r);
    const Softmax softmax(logits, 1, memory);
    const auto logprob = [&](int32_t t) { return t >= 0 && t < std::ssize(logits) ? softmax.Logprob(logits[t]) : NAN; };
    args.logprobs[r] = logprob(args.targets[r]);
    if (args.top_tokens.cols == 0) return;
    const std::span<int32_t> tokens(RowOf<int32_t>(args.top_tokens, r), args.top_tokens.cols);
    FindLikeliest(logits, tokens);
    std::ranges::transform(tokens, RowOf(args.top_logprobs, r), logprob);
  });
}

}  // namespace moiety::cpu
