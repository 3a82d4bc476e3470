#include "kernels/cuda/attention/attention.h"
#include "kernels/cuda/attention/stages.cuh"

namespace moiety::cuda {

void Attention(Context& context, const AttentionBatch& batch, const AttentionArgs& args) {
  const Rows rows(batch);
  bool fast = args.head_dim == 64 || args.head_dim == 128;
  for (const View& view : {args.qkv, args.q_norm, args.k_norm, args.rope.table, args.cache, args.out}) {
    fast = fast && HasWholeChunks(view);
  }
  if (!fast) return AttendPlainly(context, rows, args);
  AppendSpans(context, rows, args);
  AttendDecodeRows(context, rows, args);
  AttendSpans(context, rows, args);
}

void LatentAttention(Context& context, const AttentionBatch& batch, const LatentAttentionArgs& args) {
  const Rows rows(batch);
  if (rows.rows == 0) return;
  Scratch scratch(context);
  const LatentProblem problem = {.queries = scratch.Take<Bf16>(args.latent.cols * args.heads * rows.rows),
                                 .cache = args.cache.as<Bf16>(),
                                 .heads = args.heads,
                                 .width = static_cast<int>(args.latent.cols),
                                 .value_width = static_cast<int>(args.kv_b.in()),
                                 .scale = args.scale};
  AppendLatent(context, rows, args, problem);
  AbsorbKeys(context, rows.rows, args, problem);
  if (problem.width == kFastLatentWidth && problem.value_width == kFastLatentValueWidth && HasWholeChunks(args.cache)) {
    AttendLatent(context, rows, problem);
  } else {
    AttendLatentPlainly(context, rows, problem);
  }
  ProjectValues(context, rows.rows, args, problem);
}

}  // namespace moiety::cuda
