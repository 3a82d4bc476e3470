#include "tests/kernels/shards.h"

namespace moiety::testing {

Shards::Shards(Rig& rig, int ranks, int rows, int vocabulary)
    : backend_(rig.backend()),
      ranks_(ranks),
      rows_(rows),
      vocabulary_(vocabulary),
      maxima_(rig.Poisoned(DType::kF32, ranks, rows)),
      histograms_(rig.Poisoned(DType::kF32, ranks, int64_t{rows} * FloorSearch::kBins)),
      summed_(rig.Poisoned(DType::kF32, 1, histograms_.cols())),
      searches_(rig.Poisoned(DType::kI32, ranks, rows * sizeof(FloorSearch) / 4)),
      summaries_(rig.Poisoned(DType::kI32, ranks, rows * sizeof(ShardSummary) / 4)),
      alternatives_(rig.Poisoned(DType::kI32, ranks, rows * sizeof(RankedToken) / 4 * kMaxTopLogprobs)) {}

ShardArgs Shards::ArgsOf(int rank, ShardPhase phase, int pass) const {
  return {.phase = phase,
          .pass = pass,
          .rank = rank,
          .ranks = ranks_,
          .rows = rows_,
          .first_token = static_cast<int32_t>(rank * CeilDiv(vocabulary_, ranks_)),
          .vocabulary = vocabulary_,
          .most_alternatives = kMaxTopLogprobs,
          .maxima = maxima_.view().as<float>(),
          .histograms = histograms_.view().Rows(rank, 1).as<float>(),
          .searches = searches_.view().Rows(rank, 1).as<FloorSearch>(),
          .summaries = summaries_.view().as<ShardSummary>(),
          .alternatives = alternatives_.view().as<RankedToken>()};
}

View Shards::LogitsOf(int rank, const View& logits) const {
  const int64_t share = CeilDiv(vocabulary_, ranks_);
  return logits.Cols(rank * share, std::min(share, vocabulary_ - rank * share));
}

void Shards::Sample(const SampleArgs& args, int passes) const {
  const auto run = [&](int ranks, ShardPhase phase, int pass) {
    for (int rank = 0; rank < ranks; ++rank) {
      SampleArgs mine = args;
      mine.logits = LogitsOf(rank, args.logits);
      backend_.SampleShard(mine, ArgsOf(rank, phase, pass));
    }
  };
  if (passes > 0) run(ranks_, ShardPhase::kSurvey, 0);
  for (int pass = 0; pass < passes; ++pass) {
    run(ranks_, ShardPhase::kCount, pass);
    backend_.SumSlices(histograms_.view(), summed_.view());
    for (int rank = 0; rank < ranks_; ++rank) backend_.device().Copy(summed_.view(), histograms_.view().Rows(rank, 1));
  }
  run(ranks_, ShardPhase::kSummarise, passes);
  run(1, ShardPhase::kMerge, passes);  // Only once, since the ranks share the sequences' tables too.
}

void Shards::Score(const ScoreArgs& args) const {
  for (int rank = 0; rank < ranks_; ++rank) {
    ScoreArgs mine = args;
    mine.logits = LogitsOf(rank, args.logits);
    backend_.ScoreShard(mine, ArgsOf(rank, ShardPhase::kSummarise, 0));
  }
  backend_.ScoreShard(args, ArgsOf(0, ShardPhase::kMerge, 0));
}

}  // namespace moiety::testing
