// Chooses the kernels of a call of Backend::Recurrence, and launches them in order. runs.cuh declares them.
#include "kernels/cuda/recurrent/recurrent.h"
#include "kernels/cuda/recurrent/runs.cuh"

namespace moiety::cuda {
namespace {

// Writes the ring and the counts of each page that a span keeps. It runs last, since a span may overwrite those of its
// source page. A block takes one page and some heads, with a warp for each input.
__global__ void FinishSpansKernel(const __grid_constant__ AttentionRows rows,
                                  const __grid_constant__ RecurrenceArgs args, SpanPages pages) {
  LaunchDependents();
  const auto [span, i] = pages.Find(rows, blockIdx.x);
  const PagedRun run(span, args);
  float* page = i >= run.first_page() && i <= run.last_page() ? run.Page(i) : nullptr;
  if (page == nullptr && blockIdx.x > 0) return;
  WaitForInputs();
  for (int head = blockIdx.y; page != nullptr && head < args.shape.value_heads; head += gridDim.y) {
    run.KeepInputs(i, page, head, static_cast<Input>(threadIdx.x / kWarpSize));
    if (threadIdx.x == 0) *run.Count(page, head) = run.CountOf(i);
  }
}

}  // namespace

void Recurrence(Context& context, const AttentionBatch& batch, const RecurrenceArgs& args) {
  const AttentionRows rows(batch);
  const bool chunks = rows.span_count > 0 && !context.deterministic() && FitsChunks(args);
  StepTokens(context, rows, chunks ? 0 : rows.span_count, args);
  if (chunks) StepChunks(context, batch, args);
  if (rows.span_count > 0) {
    const SpanPages pages = {0, rows.span_count, rows.decode_rows};
    Launch(context, "finish_spans", FinishSpansKernel,
           {{Blocks(pages.FirstNumber(rows.span_count, rows.rows)), Blocks(args.shape.key_heads)}, kInputs * kWarpSize},
           rows, args, pages);
  }
  if (!args.shape.is_delta() || chunks) {
    ApplyGatedNorm(context, rows, args.shape.is_delta() ? rows.decode_rows : 0, args);
  }
}

}  // namespace moiety::cuda
