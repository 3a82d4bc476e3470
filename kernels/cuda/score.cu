// Backend::Score on a GPU: for each row of logits, the log-probability of a given token and of the n likeliest ones.
//
// A cluster of blocks takes one row (see cluster_row.cuh).
#include "kernels/cuda/cluster_row.cuh"
#include "kernels/cuda/ops.h"

namespace moiety::cuda {
namespace {

__global__ void __launch_bounds__(kRowThreads, 2) ScoreKernel(ScoreArgs args, RowStorage storage) {
  LaunchDependents();
  ClusterRow row(args.logits, storage);
  WaitForInputs();
  row.Load();
  const Candidate own = BestAfter(row);
  const float max = row.Reduce(own).value;
  Tally tally;
  row.ForEach([&](int /*token*/, float logit) { tally.sum += __expf(logit - max); });
  const float log_sum = logf(row.Reduce(tally).sum);
  if (row.leads()) {
    const int target = args.targets[row.row()];
    args.logprobs[row.row()] = target >= 0 && target < args.logits.cols ? row.logit(target) - max - log_sum : NAN;
  }

  const int64_t count = args.top_tokens.cols;
  ReportBest(row, own, static_cast<int>(count), [&](int place, const Candidate& best) {
    static_cast<int32_t*>(args.top_tokens.data)[row.row() * count + place] = best.token;
    static_cast<float*>(args.top_logprobs.data)[row.row() * count + place] = best.value - max - log_sum;
  });
}

}  // namespace

void Score(Context& context, const ScoreArgs& args) {
  Scratch scratch(context);
  const RowStorage storage(args.logits, scratch);
  Launch(context, "score", ScoreKernel, storage.Shape(args.logits.rows), args, storage);
}

}  // namespace moiety::cuda
