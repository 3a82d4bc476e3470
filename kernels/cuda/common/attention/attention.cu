// Chooses the kernels for each attention call, from its shapes and alignment, and launches them in order. stages.cuh
// declares them.
#include "kernels/cuda/common/attention/attention.h"
#include "kernels/cuda/common/attention/decompress.cuh"

namespace moiety::cuda::MOIETY_TIER {
namespace {

void AttendSharedKeys(Context& context, const AttentionRows& rows, const LatentProblem& problem, bool whole_chunks) {
  const bool fast = whole_chunks && HasWholeChunks(problem.reach.recent.entries) &&
                    HasWholeChunks(problem.reach.past.entries) && problem.value_width == kFastLatentValueWidth &&
                    (problem.width == kFastLatentWidth || problem.width == kFastLatentValueWidth);
  (fast ? AttendLatent : AttendLatentPlainly)(context, rows, problem);
}

// Latent attention on the compressed cache, with kv_b folded into the queries and the outputs. It appends all rows.
void AttendAbsorbed(Context& context, const AttentionBatch& batch, const LatentAttentionArgs& args,
                    const SelectArgs* select, bool decode_rows_only) {
  const AttentionRows all_rows(batch);
  if (all_rows.rows == 0) return;
  AttentionRows rows = all_rows;
  if (decode_rows_only) rows.rows = rows.decode_rows, rows.span_count = 0;
  Scratch scratch(context);
  const int64_t stride = args.latent.cols * args.heads;
  Bf16* queries = scratch.Take<Bf16>(stride * rows.rows);
  const LatentProblem problem = {.queries = queries,
                                 .query_stride = stride,
                                 .out = queries,
                                 .out_stride = stride,
                                 .reach = ReachOf(batch, args),
                                 .heads = args.heads,
                                 .width = static_cast<int>(args.latent.cols),
                                 .value_width = static_cast<int>(args.kv_b.in()),
                                 .scale = args.scale,
                                 .decode_rows_only = decode_rows_only};
  // For decode rows the selection's top-k kernel leaves most of the GPU idle, so the two kernels that prepare the
  // queries run at the same time as it.
  const bool overlaps_top_k = select != nullptr && batch.spans.empty() && HasWholeChunks(args.q) &&
                              (args.nope_dim | args.rope.table.cols) % kChunk == 0;
  if (select != nullptr) Select(context, batch, *select, overlaps_top_k);
  AppendLatent(context, all_rows, args, problem, overlaps_top_k);
  AbsorbKeys(context, rows.rows, args, problem, overlaps_top_k);
  AttendSharedKeys(context, rows, problem, true);
  ProjectValues(context, rows.rows, args, problem);
}

// A few prefill rows beside many decode rows add less time to the decode kernel than a kernel of their own would take.
// They then run as decode rows that share a sequence, as drafts do.
AttentionRows WithShortSpansAsDecodeRows(AttentionRows rows) {
  if (rows.span_count > 0 && rows.rows - rows.decode_rows <= rows.decode_rows / 8)
    rows.decode_rows = rows.rows, rows.span_count = 0, rows.share_sequences = true;
  return rows;
}

}  // namespace

void Attention(Context& context, const AttentionBatch& batch, const AttentionArgs& args) {
  const AttentionRows rows(batch);
  const int64_t rotated = args.rope.table.cols;
  const bool partial = rotated == 0 || (rotated >= 2 * kChunk && args.head_dim % rotated == 0 &&
                                        args.rope.pairing == RopePairing::kHalfSplit);
  bool fast =
      (args.head_dim == 64 || args.head_dim == 128 || args.head_dim == 256) && (rotated == args.head_dim || partial);
  for (const View& view : {args.qkv, args.q_norm, args.k_norm, args.rope.table, args.cache, args.out}) {
    fast = fast && HasWholeChunks(view);
  }
  if (fast) {
    const AttentionRows divided = WithShortSpansAsDecodeRows(rows);
    AppendAhead(context, divided, args);
    AttendDecodeRows(context, batch, divided, args);
    (context.deterministic() ? AttendSpansInDecodeOrder : AttendSpans)(context, divided, args);
  } else {
    AttendPlainly(context, rows, args);
  }
  if (args.gated) GateOutput(context, rows, args);
}

void LatentAttention(Context& context, const AttentionBatch& batch, const LatentAttentionArgs& args,
                     const LinearCall& linear, const SelectArgs* select) {
  if constexpr (kHopper) {
    if (const int heads = PlanDecompression(context, batch, args); heads > 0) {
      AttendAbsorbed(context, batch, args, select, /*decode_rows_only=*/true);
      return AttendDecompressed(context, batch, args, linear, heads);
    }
  }
  AttendAbsorbed(context, batch, args, select, /*decode_rows_only=*/false);
}

void GatheredAttention(Context& context, const AttentionBatch& batch, const GatheredAttentionArgs& args) {
  const int width = static_cast<int>(args.queries.cols / args.heads);
  AttendSharedKeys(context, AttentionRows(batch),
                   {.queries = args.queries.as<Bf16>(),
                    .query_stride = args.queries.stride,
                    .out = args.out.as<Bf16>(),
                    .out_stride = args.out.stride,
                    .reach = ReachOf(args),
                    .sinks = args.sinks,
                    .heads = args.heads,
                    .width = width,
                    .value_width = width,
                    .scale = args.scale},
                   HasWholeChunks(args.queries) && HasWholeChunks(args.out));
}

}  // namespace moiety::cuda::MOIETY_TIER
