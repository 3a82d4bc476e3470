// Backend::Sample on a GPU: draws one token from each row of logits [rows, vocabulary], without sorting it.
//
// sample_row.cuh has the steps. Truncation and alternatives are in functions that are not inlined, so that other rows
// only test for them.
#include "kernels/cuda/common/ops.h"
#include "kernels/cuda/common/sample_row.cuh"

namespace moiety::cuda::MOIETY_TIER {
namespace {

// The least logit that `truncation` keeps.
__device__ __noinline__ float FindFloor(ClusterRow row, Distribution kept, Truncation truncation) {
  __shared__ uint64_t totals[FloorSearch::kBins];
  FloorSearch search;
  for (int pass = 0; pass < truncation.passes(); ++pass) {
    const TokenCut cut = truncation.CutOf(pass);
    CountBins(row, kept, cut, pass, search, totals);
    NarrowSearch(totals, cut, pass, search);
  }
  return truncation.Floor(search, kept.max);
}

// Writes the row's `count` best tokens under `drawn.reported`. All threads of the cluster call.
__device__ __noinline__ void WriteAlternatives(ClusterRow row, DrawnToken drawn, int count, const SampleArgs& args) {
  if (drawn.reports_logits) row.Load();
  ReportBest(row, BestAfter(row), count, [&](int place, const RankedToken& best) {
    WordRow<int32_t>(args.top_tokens, row.row())[place] = best.token;
    WordRow<float>(args.top_logprobs, row.row())[place] =
        best.value >= drawn.reported.floor ? drawn.reported.Of(best.value) - logf(drawn.sum) : -INFINITY;
  });
}

__global__ void __launch_bounds__(kRowThreads, 2)
    SampleKernel(const __grid_constant__ SampleArgs args, RowStorage storage) {
  LaunchDependents();
  ClusterRow row(args.logits, storage);
  WaitForInputs();
  const SampleRow given = args.rows[row.row()];
  if (given.sequence < 0) return;
  // Every block reads the last token before the survey's barrier, and RecordToken overwrites it only after. The same
  // holds for `seen` and `counts`. From that barrier on the request is read from shared memory, to spare registers.
  __shared__ __align__(16) char request_bytes[sizeof(SampleRow)];
  auto& request = *reinterpret_cast<SampleRow*>(request_bytes);
  if (threadIdx.x == 0) request = WithCompleteSeed(given, args.last_tokens);
  const Survey survey = SurveyRow(row, args, given);
  if (!isfinite(survey.raw_max) || survey.best.value == -INFINITY) {
    if (row.leads()) RecordToken(args, row.row(), request, kNoToken, NAN);
    return;
  }

  Distribution kept = {survey.best.value, request.params.scale()};
  if (const Truncation truncation(request.params, args.logits.cols); truncation.any()) {
    kept.floor = FindFloor(row, kept, truncation);
  }
  const DrawnToken drawn = DrawToken(row, request, survey, kept);
  if (row.Owns(drawn.token)) {
    RecordToken(args, row.row(), request, drawn.token, drawn.reported.Of(drawn.LogitIn(row)) - logf(drawn.sum));
  }
  if (request.alternatives() > 0) {
    __syncwarp();
    WriteAlternatives(row, drawn, request.alternatives(), args);
  }
}

}  // namespace

void Sample(Context& context, const SampleArgs& args) {
  Scratch scratch(context);
  const RowStorage storage(context, scratch, args.logits);
  Launch(context, "sample", SampleKernel, storage.Shape(args.logits.rows), args, storage);
}

}  // namespace moiety::cuda::MOIETY_TIER
