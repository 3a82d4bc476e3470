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

struct Draw {
  int32_t token = kNoToken;
  float logprob = NAN;  // Normalised over the kept tokens.
};

Draw DrawToken(std::span<const float> logits, const Softmax& softmax, const SampleRow& row) {
  const float least_logit = LeastKept(logits, softmax, row.params);
  // The weights are relative to the best token's, so min-p is a bound on them. A token of weight 0 can never win.
  const float least_weight = std::max(row.params.min_p, FLT_MIN);
  const uint64_t key = NoiseKey(row.params.seed, row.position);
  int32_t winner = kNoToken;
  float best = -HUGE_VALF;
  float bound = HUGE_VALF;
  double mass = 0;
  for (int32_t t = 0; t < std::ssize(logits); ++t) {
    if (logits[t] < least_logit || (softmax.weights[t] < least_weight && logits[t] < softmax.top)) continue;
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
  return {winner, softmax.Exponent(logits[winner]) - static_cast<float>(std::log(mass))};
}

// A copy of `logits`, in `memory`, with the repetition penalty applied to the tokens in the bit set `seen`.
std::span<const float> Penalized(std::span<const float> logits, const uint32_t* seen, float penalty, Scratch& memory) {
  auto* out = memory.Matrix(1, std::ssize(logits)).as<float>();
  std::copy(logits.begin(), logits.end(), out);
  for (size_t first = 0; first < logits.size(); first += 32) {
    for (uint32_t bits = seen[first / 32]; bits != 0; bits &= bits - 1) {
      const size_t t = first + std::countr_zero(bits);
      if (t >= logits.size() || !std::isfinite(out[t])) continue;
      out[t] = std::clamp(out[t] > 0 ? out[t] / penalty : out[t] * penalty, -FLT_MAX, FLT_MAX);
    }
  }
  return {out, logits.size()};
}

// `seen` is null for a row without a penalty.
Draw SampleOne(std::span<const float> logits, const SampleRow& row, const uint32_t* seen) {
  thread_local Scratch penalized_memory;
  thread_local Scratch weight_memory;
  const SamplingParams& params = row.params;
  const bool greedy = params.temperature == 0;
  const std::span<const float> processed =
      seen != nullptr ? Penalized(logits, seen, params.repetition_penalty, penalized_memory) : logits;
  const Softmax softmax(processed, greedy ? 1 : params.temperature, weight_memory);
  if (!softmax.valid()) return {};

  Draw draw;
  if (greedy) {
    draw = {static_cast<int32_t>(std::ranges::find(processed, softmax.top) - processed.begin()),
            softmax.Logprob(softmax.top)};
    if (seen == nullptr) return draw;
  } else {
    draw = DrawToken(processed, softmax, row);
    if (params.logprobs_mode == LogprobsMode::kProcessed) return draw;
  }
  const float temperature = greedy || params.logprobs_mode == LogprobsMode::kRaw ? 1 : params.temperature;
  return {draw.token, Softmax(logits, temperature, weight_memory).Logprob(logits[draw.token])};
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

}  // namespace

void Sample(const Threads& threads, const SampleArgs& args) {
  threads.For(args.logits.rows, kCostPerToken * args.logits.cols, [&](int64_t r) {
    const SampleRow& row = args.rows[r];
    if (row.sequence < 0) return;
    uint32_t* seen = row.params.repetition_penalty != 1 ? RowOf<uint32_t>(args.seen, row.sequence) : nullptr;
    const Draw draw = SampleOne(LogitsOf(args.logits, r), WithCompleteSeed(row, args.last_tokens), seen);
    args.tokens[r] = draw.token;
    args.logprobs[r] = draw.logprob;
    args.last_tokens[row.sequence] = draw.token;
    if (seen != nullptr && draw.token != kNoToken) seen[draw.token / 32] |= 1U << (draw.token % 32);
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
