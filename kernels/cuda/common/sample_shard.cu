// Backend::SampleShard on a GPU. kernels/shard_sampling.h describes the phases, and sample_row.cuh has their steps.
#include "kernels/cuda/common/ops.h"
#include "kernels/cuda/common/sample_row.cuh"
#include "kernels/shard_sampling.h"

namespace moiety::cuda::MOIETY_TIER {
namespace {

// Takes in the histogram that the ranks have just summed, if there is one. In the phase kCount, it then writes this
// rank's part of the next. All threads of the cluster call, and all get the search so far.
__device__ __noinline__ FloorSearch AdvanceSearch(ClusterRow row, Distribution kept, Truncation truncation,
                                                  const ShardArgs& shard) {
  __shared__ uint64_t totals[FloorSearch::kBins];
  float* histogram = shard.HistogramOf(row.row());
  FloorSearch search = shard.SearchOf(truncation, row.row());
  if (shard.HasHistogram(truncation)) {
    if (threadIdx.x < FloorSearch::kBins) totals[threadIdx.x] = __float2ull_rn(histogram[threadIdx.x]);
    __syncthreads();
    NarrowSearch(totals, truncation.CutOf(shard.pass - 1), shard.pass - 1, search);
  }
  if (shard.phase != ShardPhase::kCount) return search;

  const bool counts = shard.pass < truncation.passes();
  if (counts) CountBins(row, kept, truncation.CutOf(shard.pass), shard.pass, search, totals);
  row.cluster().Sync();  // Every block has read what is now overwritten.
  if (counts && row.rank() == 0 && threadIdx.x < FloorSearch::kBins) {
    histogram[threadIdx.x] = static_cast<float>(totals[threadIdx.x]);
  }
  if (row.leads()) shard.searches[row.row()] = search;
  return search;
}

// Writes the `count` best tokens of the row's values, or with `reload` of its logits. All threads of the cluster call.
__device__ __noinline__ void ListAlternatives(ClusterRow row, bool reload, int count, RankedToken* out) {
  if (reload) row.Load();
  ReportBest(row, BestAfter(row), count, [&](int place, const RankedToken& best) { out[place] = best; });
}

// Every phase but the last.
__global__ void __launch_bounds__(kRowThreads, 2)
    SampleShardKernel(SampleArgs args, const __grid_constant__ ShardArgs shard, RowStorage storage) {
  LaunchDependents();
  ClusterRow row(args.logits, storage, shard.first_token);
  WaitForInputs();
  SampleRow request = args.rows[row.row()];
  const Truncation truncation(request.params, shard.vocabulary);
  if (request.sequence < 0 || !shard.Concerns(truncation)) return;
  request = WithCompleteSeed(request, args.last_tokens);
  const Survey survey = SurveyRow(row, args, request);
  const int64_t mine = shard.IndexOf(shard.rank, row.row());
  const float best = survey.raw_max == INFINITY ? INFINITY : survey.best.value;
  if (shard.phase == ShardPhase::kSurvey) {
    if (row.leads()) shard.maxima[mine] = best;
    return;
  }

  Distribution kept = {shard.MaxOf(truncation, row.row(), best), request.params.scale()};
  if (kept.max == INFINITY) {
    if (row.leads()) shard.summaries[mine] = {.sum = NAN};
    return;
  }
  if (truncation.any()) kept.floor = truncation.Floor(AdvanceSearch(row, kept, truncation, shard), kept.max);
  if (shard.phase == ShardPhase::kCount) return;

  const DrawnToken drawn = DrawToken(row, request, survey, kept);
  ShardSummary summary = {.base = drawn.reported.max, .floor = drawn.reported.floor, .sum = drawn.sum, .max = kept.max};
  if (row.Owns(drawn.token)) {
    summary.chosen = {row.value(drawn.token), drawn.token};
    summary.noise = GumbelNoise(NoiseKey(request.params.seed, request.position), drawn.token);
    summary.logit = drawn.LogitIn(row);
    shard.summaries[mine] = summary;
  } else if (drawn.token == RankedToken{}.token && row.leads()) {
    shard.summaries[mine] = summary;
  }
  if (request.alternatives() > 0) {
    __syncwarp();
    ListAlternatives(row, drawn.reports_logits, request.alternatives(), shard.AlternativesOf(shard.rank, row.row()));
  }
}

__global__ void MergeSamplesKernel(const __grid_constant__ SampleArgs args, const __grid_constant__ ShardArgs shard) {
  LaunchDependents();
  WaitForInputs();
  MergeSamples(args, shard, blockIdx.x, threadIdx.x, blockDim.x);
}

}  // namespace

void SampleShard(Context& context, const SampleArgs& args, const ShardArgs& shard) {
  if (shard.phase == ShardPhase::kMerge) {
    return Launch(context, "merge samples", MergeSamplesKernel, {Blocks(shard.rows), kMaxTopLogprobs}, args, shard);
  }
  Scratch scratch(context);
  const RowStorage storage(context, scratch, args.logits);
  Launch(context, "sample a shard", SampleShardKernel, storage.Shape(shard.rows), args, shard, storage);
}

}  // namespace moiety::cuda::MOIETY_TIER
