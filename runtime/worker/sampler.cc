#include "runtime/worker/sampler.h"

#include <algorithm>

#include "kernels/shard_sampling.h"

namespace moiety {

SamplingNeeds SamplingNeeds::Of(const GroupPlan& plan) {
  SamplingNeeds needs;
  for (const SequenceStep& sequence : plan.sequences) {
    if (!sequence.sample) continue;
    const Truncation truncation(sequence.sampling, INT32_MAX);
    needs.truncation |= truncation.any();
    needs.search_passes = std::max(needs.search_passes, truncation.passes());
    needs.alternatives = std::max(needs.alternatives, sequence.sampling.alternatives);
  }
  return needs;
}

SamplingNeeds SamplingNeeds::All() { return {true, 2 * FloorSearch::kPasses, kMaxTopLogprobs}; }

void Sampler::Plan(int64_t most_rows, Arena& arena) {
  if (group_.size() == 1) return;
  const int64_t all_rows = group_.size() * most_rows;
  arena.Plan(maxima_, DType::kF32, all_rows, 1);
  arena.Plan(histograms_, DType::kF32, most_rows, FloorSearch::kBins);
  arena.Plan(searches_, DType::kU8, most_rows, sizeof(FloorSearch));
  arena.Plan(summaries_, DType::kU8, all_rows, sizeof(ShardSummary));
  arena.Plan(alternatives_, DType::kU8, all_rows, kMaxTopLogprobs * sizeof(RankedToken));
}

ShardArgs Sampler::ArgsFor(int64_t rows, int64_t alternatives) const {
  return {.rank = group_.rank(),
          .ranks = group_.size(),
          .rows = static_cast<int32_t>(rows),
          .first_token = static_cast<int32_t>(shard_.begin),
          .vocabulary = vocabulary_,
          .most_alternatives = static_cast<int32_t>(alternatives),
          .maxima = maxima_.as<float>(),
          .histograms = histograms_.as<float>(),
          .searches = searches_.as<FloorSearch>(),
          .summaries = summaries_.as<ShardSummary>(),
          .alternatives = alternatives_.as<RankedToken>()};
}

void Sampler::GatherSummaries(const ShardArgs& shard) const {
  const int64_t all_rows = int64_t{shard.ranks} * shard.rows;
  const View parts[] = {summaries_.Rows(0, all_rows),
                        alternatives_.Shaped(all_rows, shard.most_alternatives * int64_t{sizeof(RankedToken)})};
  group_.AllGather({parts, shard.most_alternatives > 0 ? 2U : 1U});
}

void Sampler::Sample(const SampleArgs& args, const SamplingNeeds& needs) const {
  if (group_.size() == 1) return backend_.Sample(args);
  ShardArgs shard = ArgsFor(args.logits.rows, args.top_tokens ? needs.alternatives : 0);
  const auto run = [&](ShardPhase phase) {
    shard.phase = phase;
    backend_.SampleShard(args, shard);
  };
  if (needs.truncation) {
    run(ShardPhase::kSurvey);
    const View maxima = maxima_.Rows(0, int64_t{shard.ranks} * shard.rows);
    group_.AllGather({&maxima, 1});
  }
  for (; shard.pass < needs.search_passes; ++shard.pass) {
    run(ShardPhase::kCount);
    group_.Sum(histograms_.Rows(0, shard.rows));
  }
  run(ShardPhase::kSummarise);
  GatherSummaries(shard);
  run(ShardPhase::kMerge);
}

void Sampler::Score(const ScoreArgs& args) const {
  if (group_.size() == 1) return backend_.Score(args);
  ShardArgs shard = ArgsFor(args.logits.rows, args.top_tokens.cols);
  backend_.ScoreShard(args, shard);
  GatherSummaries(shard);
  shard.phase = ShardPhase::kMerge;
  backend_.ScoreShard(args, shard);
}

}  // namespace moiety
