// Backend::Sample and Backend::Score on the CPU, with a task for each row of logits.
//
// Sampling sorts nothing. Top-k and top-p are turned into the least logit that they keep, and the token is drawn by the
// Gumbel-max trick: it is the kept token whose scaled logit plus Gumbel noise is largest.
#include <algorithm>
#include <array>
#include <functional>

#include "kernels/cpu/logit_row.h"
#include "kernels/cpu/ops.h"

namespace moiety::cpu {
namespace {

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
float LeastKept(const Softmax& softmax, const SamplingParams& params) {
  const std::span<const float> logits = softmax.row.logits;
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

void WriteAlternatives(const Softmax& softmax, int64_t count, int32_t* tokens, float* logprobs) {
  std::array<RankedToken, kMaxTopLogprobs> best;
  FindLikeliest(softmax.row, std::span(best).first(count));
  for (int64_t place = 0; place < count; ++place) {
    tokens[place] = best[place].exists() ? best[place].token : kNoToken;
    logprobs[place] = best[place].exists() && softmax.valid() ? softmax.Logprob(best[place].token) : NAN;
  }
}

void SampleOne(const SampleArgs& args, int64_t r) {
  thread_local Scratch adjusted_memory;
  thread_local Scratch weight_memory;
  const SampleRow request = WithCompleteSeed(args.rows[r], args.last_tokens);
  const SamplingParams& params = request.params;
  const bool greedy = params.temperature == 0;
  const LogitRow logits(args.logits, r, 0);
  const LogitRow adjusted = Adjusted(logits, request, args, adjusted_memory);
  Softmax softmax(adjusted, adjusted.Max(), greedy ? 1 : params.scale(), weight_memory);
  if (!softmax.valid()) return RecordToken(args, r, request, kNoToken, NAN);

  int32_t token = kNoToken;
  if (greedy) {
    token = static_cast<int32_t>(std::ranges::find(adjusted.logits, softmax.top) - adjusted.logits.begin());
  } else {
    softmax.least_logit = LeastKept(softmax, params);
    softmax.least_weight = params.min_p;
    token = softmax.Draw(NoiseKey(params.seed, request.position));
  }
  // The log-probabilities may be asked for under another distribution than the one that was sampled.
  if (greedy ? adjusted.logits.data() != logits.logits.data() : !params.reports_processed()) {
    softmax = Softmax(logits, logits.Max(), params.reported_scale(), weight_memory);
  }
  RecordToken(args, r, request, token, softmax.Logprob(token));
  if (request.alternatives() > 0) {
    WriteAlternatives(softmax, request.alternatives(), RowOf<int32_t>(args.top_tokens, r), RowOf(args.top_logprobs, r));
  }
}

}  // namespace

void Sample(const Threads& threads, const SampleArgs& args) {
  threads.For(args.logits.rows, kCostPerToken * args.logits.cols, [&](int64_t r) {
    if (args.rows[r].sequence >= 0) SampleOne(args, r);
  });
}

void Score(const Threads& threads, const ScoreArgs& args) {
  threads.For(args.logits.rows, kCostPerToken * args.logits.cols, [&](int64_t r) {
    thread_local Scratch memory;
    const LogitRow logits(args.logits, r, 0);
    const Softmax softmax(logits, logits.Max(), 1, memory);
    args.logprobs[r] = logits.Has(args.targets[r]) && softmax.valid() ? softmax.Logprob(args.targets[r]) : NAN;
    WriteAlternatives(softmax, args.top_tokens.cols, RowOf<int32_t>(args.top_tokens, r), RowOf(args.top_logprobs, r));
  });
}

}  // namespace moiety::cpu
