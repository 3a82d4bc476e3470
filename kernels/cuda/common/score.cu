// Backend::Score and Backend::ScoreShard on a GPU: for each row of logits, the log-probability of a given token and of
// the n likeliest ones.
//
// A cluster of blocks takes one row (see cluster_row.cuh).
#include "kernels/cuda/common/cluster_row.cuh"
#include "kernels/cuda/common/ops.h"
#include "kernels/shard_sampling.h"

namespace moiety::cuda::MOIETY_TIER {
namespace {

// The row's sum of exp(logit - base). All threads of the cluster call, and all get the result.
__device__ __forceinline__ float SumOfExponentials(ClusterRow& row, float base) {
  Tally tally;
  row.ForEach([&](int /*token*/, float logit) { tally.sum += __expf(logit - base); });
  return row.Reduce(tally).sum;
}

__global__ void __launch_bounds__(kRowThreads, 2) ScoreKernel(ScoreArgs args, RowStorage storage) {
  LaunchDependents();
  ClusterRow row(args.logits, storage);
  WaitForInputs();
  row.Load();
  const RankedToken own = BestAfter(row);
  const float max = row.Reduce(own).value;
  const float log_sum = logf(SumOfExponentials(row, max));
  if (row.leads()) {
    const int target = args.targets[row.row()];
    args.logprobs[row.row()] = target >= 0 && target < args.logits.cols ? row.logit(target) - max - log_sum : NAN;
  }

  const int64_t count = args.top_tokens.cols;
  ReportBest(row, own, static_cast<int>(count), [&](int place, const RankedToken& best) {
    static_cast<int32_t*>(args.top_tokens.data)[row.row() * count + place] = best.token;
    static_cast<float*>(args.top_logprobs.data)[row.row() * count + place] = best.value - max - log_sum;
  });
}

__global__ void __launch_bounds__(kRowThreads, 2)
    ScoreShardKernel(ScoreArgs args, ShardArgs shard, RowStorage storage) {
  LaunchDependents();
  ClusterRow row(args.logits, storage, shard.first_token);
  WaitForInputs();
  row.Load();
  const RankedToken own = BestAfter(row);
  ShardSummary summary = {.base = fmaxf(row.Reduce(own).value, -FLT_MAX)};
  summary.sum = SumOfExponentials(row, summary.base);
  if (row.leads()) {
    if (const int target = args.targets[row.row()];
        target >= shard.first_token && target - shard.first_token < args.logits.cols) {
      summary.chosen.token = target;
      summary.logit = row.logit(target);
    }
    shard.summaries[shard.IndexOf(shard.rank, row.row())] = summary;
  }
  ReportBest(row, own, static_cast<int>(args.top_tokens.cols),
             [&](int place, const RankedToken& best) { shard.AlternativesOf(shard.rank, row.row())[place] = best; });
}

__global__ void MergeScoresKernel(const __grid_constant__ ScoreArgs args, const __grid_constant__ ShardArgs shard) {
  LaunchDependents();
  WaitForInputs();
  MergeScores(args, shard, blockIdx.x, threadIdx.x, blockDim.x);
}

}  // namespace

void Score(Context& context, const ScoreArgs& args) {
  Scratch scratch(context);
  const RowStorage storage(context, scratch, args.logits);
  Launch(context, "score", ScoreKernel, storage.Shape(args.logits.rows), args, storage);
}

void ScoreShard(Context& context, const ScoreArgs& args, const ShardArgs& shard) {
  if (shard.phase == ShardPhase::kMerge) {
    return Launch(context, "merge scores", MergeScoresKernel, {Blocks(shard.rows), kMaxTopLogprobs}, args, shard);
  }
  Scratch scratch(context);
  const RowStorage storage(context, scratch, args.logits);
  Launch(context, "score a shard", ScoreShardKernel, storage.Shape(shard.rows), args, shard, storage);
}

}  // namespace moiety::cuda::MOIETY_TIER
