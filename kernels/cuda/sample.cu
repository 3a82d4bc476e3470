// Backend::Sample on a GPU: draws one token from each row of logits [rows, vocabulary], without sorting it.
//
// sample_row.cuh has the steps. Truncation and alternatives are in functions that are not inlined, so that other rows
// only test for them.
#include "kernels/cuda/ops.h"
#include "kernels/cuda/sample_row.cuh"

namespace moiety::cuda {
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

// Writes the `count` best tokens of the row's values, or with `reload` of its logits, and their log-probabilities under
// `reported`, whose probabilities add up to `sum`. All threads of the cluster call.
__device__ __noinline__ void WriteAlternatives(ClusterRow row, bool reload, Distribution reported, float sum, int count,
                                               int32_t* tokens, float* logprobs) {
  if (reload) row.Load();
  ReportBest(row, BestAfter(row), count, [&](int place, const RankedToken& best) {
    tokens[place] = best.token;
    logprobs[place] = best.value >= reported.floor ? reported.Of(best.value) - logf(sum) : -INFINITY;
  });
}

__global__ void __launch_bounds__(kRowThreads, 2) SampleKernel(SampleArgs args, RowStorage storage) {
  LaunchDependents();
  ClusterRow row(args.logits, storage);
  WaitForInputs();
  SampleRow request = args.rows[row.row()];
  if (request.sequence < 0) return;
  // Every block reads the last token before the survey's barrier, and RecordToken overwrites it only after. The same
  // holds for `seen` and `counts`.
  request = WithCompleteSeed(request, args.last_tokens);
  const Survey survey = SurveyRow(row, args, request);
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
    WriteAlternatives(row, drawn.reports_logits, drawn.reported, drawn.sum, request.alternatives(),
                      WordRow<int32_t>(args.top_tokens, row.row()), WordRow<float>(args.top_logprobs, row.row()));
  }
}

}  // namespace

void Sample(Context& context, const SampleArgs& args) {
  Scratch scratch(context);
  const RowStorage storage(args.logits, scratch);
  Launch(context, "sample", SampleKernel, storage.Shape(args.logits.rows), args, storage);
}

}  // namespace moiety::cuda
