// Backend::SampleShard and Backend::ScoreShard on the CPU, with a task for each row. kernels/shard_sampling.h describes
// the phases.
#include <algorithm>
#include <array>
#include <numeric>

#include "kernels/cpu/logit_row.h"
#include "kernels/cpu/ops.h"
#include "kernels/shard_sampling.h"

namespace moiety::cpu {
namespace {

using Histogram = std::array<uint64_t, FloorSearch::kBins>;

// Ends `pass` of `search` at the first bin where the running sum of `summed` reaches the target.
void NarrowSearch(const float* summed, const TokenCut& cut, int pass, FloorSearch& search) {
  Histogram totals;
  std::transform(summed, summed + totals.size(), totals.begin(), [](float sum) { return static_cast<uint64_t>(sum); });
  uint64_t rest = search.Target(cut, pass, std::reduce(totals.begin(), totals.end()));
  int bin = 0;
  for (; totals[bin] < rest; ++bin) rest -= totals[bin];
  search.Narrow(pass, bin, rest);
}

void CountBins(const LogitRow& row, float max, float scale, const TokenCut& cut, int pass, const FloorSearch& search,
               float* out) {
  Histogram totals = {};
  for (const float logit : row.logits) {
    const int bin = search.BinOf(pass, max, logit);
    if (bin < 0) continue;
    totals[bin] += cut.count > 0 ? 1 : std::llround(std::exp((logit - max) * scale) * FloorSearch::kBestWeight);
  }
  std::ranges::transform(totals, out, [](uint64_t total) { return static_cast<float>(total); });
}

// The best logit, or +inf if any is NaN.
float MaxOrInfinity(const LogitRow& row) {
  return std::ranges::any_of(row.logits, [](float logit) { return std::isnan(logit); }) ? HUGE_VALF : row.Max();
}

// Draws from the `adjusted` logits at or above `floor`. None exceeds `max`.
ShardSummary Summarise(const LogitRow& logits, const LogitRow& adjusted, const SampleRow& request, float max,
                       float floor) {
  thread_local Scratch memory;
  const SamplingParams& params = request.params;
  ShardSummary summary = {.base = max, .floor = floor, .max = max};
  int32_t token = kNoToken;
  if (params.temperature == 0) {
    const auto best = std::ranges::find(adjusted.logits, max);
    if (best != adjusted.logits.end())
      token = adjusted.first_token + static_cast<int32_t>(best - adjusted.logits.begin());
  } else {
    Softmax kept(adjusted, max, params.scale(), memory);
    kept.least_logit = floor;
    token = kept.Draw(NoiseKey(params.seed, request.position));
    summary.sum = kept.total;
  }
  if (!params.reports_processed()) {
    summary.base = std::max(logits.Max(), -FLT_MAX);
    summary.floor = -FLT_MAX;
    summary.sum = Softmax(logits, summary.base, params.reported_scale(), memory).total;
  }
  if (token != kNoToken) {
    summary.chosen = {adjusted[token], token};
    summary.noise = GumbelNoise(NoiseKey(params.seed, request.position), token);
    summary.logit = params.reports_processed() ? adjusted[token] : logits[token];
  }
  return summary;
}

// Every phase but the last.
void RunPhase(const SampleArgs& args, const ShardArgs& shard, int r) {
  thread_local Scratch memory;
  const Truncation truncation(args.rows[r].params, shard.vocabulary);
  if (args.rows[r].sequence < 0 || !shard.Concerns(truncation)) return;
  const SampleRow request = WithCompleteSeed(args.rows[r], args.last_tokens);
  const LogitRow logits(args.logits, r, shard.first_token);
  const LogitRow adjusted = Adjusted(logits, request, args, memory);
  const int64_t mine = shard.IndexOf(shard.rank, r);
  if (shard.phase == ShardPhase::kSurvey) {
    shard.maxima[mine] = MaxOrInfinity(adjusted);
    return;
  }

  const float max = shard.MaxOf(truncation, r, truncation.any() ? -HUGE_VALF : MaxOrInfinity(adjusted));
  if (max == HUGE_VALF) {
    shard.summaries[mine] = {.sum = NAN};
    return;
  }
  FloorSearch search = shard.SearchOf(truncation, r);
  if (shard.HasHistogram(truncation)) {
    NarrowSearch(shard.HistogramOf(r), truncation.CutOf(shard.pass - 1), shard.pass - 1, search);
  }
  if (shard.phase == ShardPhase::kCount) {
    shard.searches[r] = search;
    if (shard.pass == truncation.passes()) return;
    return CountBins(adjusted, max, request.params.scale(), truncation.CutOf(shard.pass), shard.pass, search,
                     shard.HistogramOf(r));
  }
  shard.summaries[mine] = Summarise(logits, adjusted, request, max, truncation.Floor(search, max));
  FindLikeliest(request.params.reports_processed() ? adjusted : logits,
                {shard.AlternativesOf(shard.rank, r), static_cast<size_t>(request.alternatives())});
}

void SummariseScores(const ScoreArgs& args, const ShardArgs& shard, int r) {
  thread_local Scratch memory;
  const LogitRow logits(args.logits, r, shard.first_token);
  ShardSummary summary = {.base = std::max(-FLT_MAX, logits.Max())};
  summary.sum = Softmax(logits, summary.base, 1, memory).total;
  if (const int32_t target = args.targets[r]; logits.Has(target)) {
    summary.chosen.token = target;
    summary.logit = logits[target];
  }
  shard.summaries[shard.IndexOf(shard.rank, r)] = summary;
  FindLikeliest(logits, {shard.AlternativesOf(shard.rank, r), static_cast<size_t>(args.top_tokens.cols)});
}

}  // namespace

void SampleShard(const Threads& threads, const SampleArgs& args, const ShardArgs& shard) {
  if (shard.phase == ShardPhase::kMerge) {
    for (int r = 0; r < shard.rows; ++r) MergeSamples(args, shard, r, 0, 1);
    return;
  }
  threads.For(shard.rows, kCostPerToken * args.logits.cols,
              [&](int64_t r) { RunPhase(args, shard, static_cast<int>(r)); });
}

void ScoreShard(const Threads& threads, const ScoreArgs& args, const ShardArgs& shard) {
  if (shard.phase == ShardPhase::kMerge) {
    for (int r = 0; r < shard.rows; ++r) MergeScores(args, shard, r, 0, 1);
    return;
  }
  threads.For(shard.rows, kCostPerToken * args.logits.cols,
              [&](int64_t r) { SummariseScores(args, shard, static_cast<int>(r)); });
}

}  // namespace moiety::cpu
