// Arguments of Backend::SampleShard and Backend::ScoreShard, which sample and score when each rank has the logits of
// one shard of the vocabulary, and the code of their last phase, which both back ends run.
//
// Each call runs one phase. Between phases the caller lets the ranks exchange a few numbers for each row:
//
//   kSurvey, then an all-gather of `maxima`              only if some row has top-k, top-p or min-p
//   kCount, then an all-reduce of `histograms`           once for each pass of the longest FloorSearch
//   kSummarise, then an all-gather of `summaries` and `alternatives`
//   kMerge
//
// A token's noise depends only on its id, so the best of the ranks' draws is the draw from the whole vocabulary. Every
// rank merges the same summaries in the same order, and so gets the same bits. A row's bits do not depend on which
// phases are run for the sake of other rows. Scoring has only the last two phases.
#pragma once

#include "kernels/token_ranking.h"

namespace moiety {

enum class ShardPhase : int32_t { kSurvey, kCount, kSummarise, kMerge };

// What one rank knows of one row.
struct ShardSummary {
  // Of the distribution that log-probabilities are reported under: the shard's sum of exp((logit - base) * scale) over
  // the logits at or above `floor`. The sum is NaN if a logit is NaN or +inf.
  float base = -FLT_MAX;
  float floor = -FLT_MAX;
  float sum = 0;
  float max = -FLT_MAX;  // The best logit after biases and penalties.
  RankedToken chosen;    // The token drawn from the shard, with such a logit; or the token to score, if it is here.
  float noise = 0;       // That token's GumbelNoise.
  float logit = NAN;     // Its logit in the reported distribution.
};

// All pointers are device memory.
struct ShardArgs {
  ShardPhase phase = ShardPhase::kSummarise;
  int32_t pass = 0;  // How many kCount phases came before.
  int32_t rank = 0;
  int32_t ranks = 1;
  int32_t rows = 0;
  int32_t first_token = 0;  // The token of the logits' first column.
  int32_t vocabulary = 0;
  int32_t most_alternatives = 0;  // No row asks for more.

  float* maxima = nullptr;              // [ranks, rows]: the best logit, or +inf if a logit is NaN.
  float* histograms = nullptr;          // [rows, FloorSearch::kBins]
  FloorSearch* searches = nullptr;      // [rows]. Each rank keeps its own between phases.
  ShardSummary* summaries = nullptr;    // [ranks, rows]
  RankedToken* alternatives = nullptr;  // [ranks, rows, most_alternatives], each rank's best first.

  MOIETY_HOST_DEVICE int64_t IndexOf(int peer, int row) const { return int64_t{peer} * rows + row; }
  MOIETY_HOST_DEVICE RankedToken* AlternativesOf(int peer, int row) const {
    return alternatives + IndexOf(peer, row) * most_alternatives;
  }
  MOIETY_HOST_DEVICE float* HistogramOf(int row) const { return histograms + int64_t{row} * FloorSearch::kBins; }

  // Whether this phase, which comes before kMerge, has anything to do for a row.
  MOIETY_HOST_DEVICE bool Concerns(const Truncation& truncation) const {
    if (phase == ShardPhase::kSurvey) return truncation.any();
    return phase == ShardPhase::kSummarise || (truncation.passes() > 0 && pass <= truncation.passes());
  }
  // Whether `histograms` holds a pass of the row's search that has not been evaluated yet.
  MOIETY_HOST_DEVICE bool HasHistogram(const Truncation& truncation) const {
    return pass > 0 && pass <= truncation.passes();
  }
  MOIETY_HOST_DEVICE FloorSearch SearchOf(const Truncation& truncation, int row) const {
    return pass > 0 && truncation.passes() > 0 ? searches[row] : FloorSearch{};
  }
  // The logit that the row's probabilities are relative to: the best of all ranks if it is truncated, and else `own`.
  // It is never -inf.
  MOIETY_HOST_DEVICE float MaxOf(const Truncation& truncation, int row, float own) const {
    for (int peer = 0; truncation.any() && peer < ranks; ++peer) own = fmaxf(own, maxima[IndexOf(peer, row)]);
    return fmaxf(own, -FLT_MAX);
  }
};

// One row's distribution over the whole vocabulary, from every rank's summary.
class MergedRow {
 public:
  MOIETY_HOST_DEVICE MergedRow(const ShardArgs& shard, int row, float scale) : shard_(shard), row_(row), scale_(scale) {
    for (int peer = 0; peer < shard.ranks; ++peer) base_ = fmaxf(base_, of(peer).base);
    float sum = 0;
    for (int peer = 0; peer < shard.ranks; ++peer) sum += of(peer).sum * expf((of(peer).base - base_) * scale);
    log_sum_ = logf(sum);
  }

  MOIETY_HOST_DEVICE const ShardSummary& of(int peer) const { return shard_.summaries[shard_.IndexOf(peer, row_)]; }
  MOIETY_HOST_DEVICE bool valid() const { return fabsf(log_sum_) <= FLT_MAX; }
  MOIETY_HOST_DEVICE float Logprob(float logit) const {
    if (!valid()) return NAN;
    return logit < of(0).floor ? -INFINITY : fmaf(logit - base_, scale_, -log_sum_);
  }

  // Writes the `count` best of all ranks' alternatives. `lanes` threads may share the work, each with its own `lane`.
  MOIETY_HOST_DEVICE void WriteAlternatives(int count, int32_t* tokens, float* logprobs, int lane, int lanes) const {
    for (int i = lane; i < shard_.ranks * count; i += lanes) {
      const RankedToken entry = shard_.AlternativesOf(i / count, row_)[i % count];
      int place = 0;
      for (int peer = 0; peer < shard_.ranks && place < count; ++peer) place += CountBetter(peer, count, entry);
      if (place >= count) continue;
      tokens[place] = entry.token;
      logprobs[place] = Logprob(entry.value);
    }
  }

 private:
  // How many of `peer`'s first `count` alternatives beat `entry`.
  MOIETY_HOST_DEVICE int CountBetter(int peer, int count, const RankedToken& entry) const {
    const RankedToken* sorted = shard_.AlternativesOf(peer, row_);
    int better = 0;
    while (better < count) {
      const int middle = (better + count) / 2;
      if (sorted[middle].Beats(entry)) {
        better = middle + 1;
      } else {
        count = middle;
      }
    }
    return better;
  }

  const ShardArgs& shard_;
  int row_;
  float scale_;
  float base_ = -FLT_MAX;
  float log_sum_;
};

// The phase kMerge of Backend::SampleShard for one row. `lanes` threads may share it, each with its own `lane`.
MOIETY_HOST_DEVICE inline void MergeSamples(const SampleArgs& args, const ShardArgs& shard, int row, int lane,
                                            int lanes) {
  const SampleRow& request = args.rows[row];
  if (request.sequence < 0) return;
  const SamplingParams& params = request.params;
  const MergedRow merged(shard, row, params.reported_scale());
  float max = -FLT_MAX;
  for (int peer = 0; peer < shard.ranks; ++peer) max = fmaxf(max, merged.of(peer).max);
  RankedToken winner;
  float logit = NAN;
  for (int peer = 0; peer < shard.ranks; ++peer) {
    const ShardSummary& summary = merged.of(peer);
    RankedToken draw = summary.chosen;
    if (params.temperature != 0) draw.value = (draw.value - max) * params.scale() + summary.noise;
    if (!draw.exists() || !draw.Beats(winner)) continue;
    winner = draw;
    logit = summary.logit;
  }
  const bool drawn = merged.valid() && winner.exists();
  if (lane == 0) RecordToken(args, row, request, drawn ? winner.token : kNoToken, drawn ? merged.Logprob(logit) : NAN);
  if (!drawn || request.alternatives() == 0) return;
  merged.WriteAlternatives(request.alternatives(), WordRow<int32_t>(args.top_tokens, row),
                           WordRow<float>(args.top_logprobs, row), lane, lanes);
}

// Likewise for Backend::ScoreShard.
MOIETY_HOST_DEVICE inline void MergeScores(const ScoreArgs& args, const ShardArgs& shard, int row, int lane,
                                           int lanes) {
  const MergedRow merged(shard, row, 1);
  float logit = NAN;
  for (int peer = 0; peer < shard.ranks; ++peer) {
    if (merged.of(peer).chosen.exists()) logit = merged.of(peer).logit;
  }
  if (lane == 0) args.logprobs[row] = merged.Logprob(logit);
  merged.WriteAlternatives(static_cast<int>(args.top_tokens.cols), WordRow<int32_t>(args.top_tokens, row),
                           WordRow<float>(args.top_logprobs, row), lane, lanes);
}

}  // namespace moiety
