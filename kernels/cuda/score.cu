// Backend::Score on a GPU: for each row of logits, the log-probability of a given token and of the n likeliest ones.
//
// A cluster of blocks takes one row (see cluster_row.cuh). The likeliest tokens are found one at a time: each thread
// offers its best remaining token, and only the thread that won has to search again.
#include "kernels/cuda/cluster_row.cuh"
#include "kernels/cuda/ops.h"

namespace moiety::cuda {
namespace {

// This thread's best token among those that rank below `last`. NaN counts as -inf, so the result is a real token id
// even for such a row.
__device__ __forceinline__ Candidate BestAfter(const ClusterRow& row, const Candidate& last) {
  Candidate best;
  row.ForEach([&](int token, float logit) {
    if (const Candidate next = {fmaxf(logit, -INFINITY), token}; last.Beats(next)) best.Merge(next);
  });
  return best;
}

__global__ void __launch_bounds__(kRowThreads, 2) ScoreKernel(ScoreArgs args, RowStorage storage) {
  LaunchDependents();
  ClusterRow row(args.logits, storage);
  WaitForInputs();
  row.Load();
  Candidate own = BestAfter(row, {INFINITY, -1});
  Candidate best = row.Reduce(own);
  const float max = best.value;
  Tally tally;
  row.ForEach([&](int /*token*/, float logit) { tally.sum += __expf(logit - max); });
  const float log_sum = logf(row.Reduce(tally).sum);
  if (row.leads()) {
    const int target = args.targets[row.row()];
    args.logprobs[row.row()] = target >= 0 && target < args.logits.cols ? row.logit(target) - max - log_sum : NAN;
  }

  const int64_t count = args.top_tokens.cols;
  for (int i = 0; i < count; ++i) {
    if (i > 0) {
      if (own.token == best.token) own = BestAfter(row, best);
      best = row.Reduce(own);
    }
    if (row.leads()) {
      static_cast<int32_t*>(args.top_tokens.data)[row.row() * count + i] = best.token;
      static_cast<float*>(args.top_logprobs.data)[row.row() * count + i] = best.value - max - log_sum;
    }
  }
}

}  // namespace

void Score(Context& context, const ScoreArgs& args) {
  Scratch scratch(context);
  const RowStorage storage(args.logits, scratch);
  Launch(context, "score", ScoreKernel, storage.Shape(args.logits.rows), args, storage);
}

}  // namespace moiety::cuda
