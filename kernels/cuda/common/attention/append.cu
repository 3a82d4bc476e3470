// Normalises and rotates the heads of grouped-query attention, and appends keys and values to the KV cache.
// Also applies the output gate.
#include "kernels/cuda/common/activation.cuh"
#include "kernels/cuda/common/attention/heads.cuh"

namespace moiety::cuda::MOIETY_TIER {
namespace {

constexpr int kThreads = 256;

// Takes the rows from `first_row` on, with a few lanes for each head (see heads.cuh). The queries of prefill rows are
// rewritten in place. Those of decode rows are left alone, since the decode kernel prepares them itself.
template <int kWidth>
__global__ void __launch_bounds__(kThreads) AppendKernel(AttentionRows rows, AttentionArgs args, int first_row) {
  LaunchDependents();
  const int row_heads = args.heads + 2 * args.kv_heads;
  const int index = blockIdx.x * (kThreads / HeadChunks<kWidth>::kLanes) + threadIdx.x / HeadChunks<kWidth>::kLanes;
  const int wanted_row = first_row + index / row_heads;
  const int row = min(wanted_row, rows.rows - 1);
  const int head = index % row_heads;
  WaitForInputs();
  const int sequence = rows.sequences[row];
  const int position = sequence < 0 ? 0 : rows.positions[row];
  const int page = sequence < 0 ? 0 : rows.PagesOf(sequence)[position / kPageSize];
  const HeadChunks<kWidth> chunks = PrepareHead<kWidth>(args, row, head, position);
  if (row != wanted_row || sequence < 0 || (head < args.heads && row < rows.decode_rows)) return;
  if (head < args.heads) return chunks.Store(HeadOf(args, row, head));
  chunks.Append(args.cache, CacheEntry(args, page, head - args.heads, position));
}

// A thread takes one chunk of one head.
__global__ void GateKernel(AttentionRows rows, AttentionArgs args, bool whole) {
  LaunchDependents();
  const auto [index, col] = PlaceOfThread(args.head_dim);
  const int row = static_cast<int>(index) / args.heads;
  const int head = static_cast<int>(index) % args.heads;
  WaitForInputs();
  if (row >= rows.rows || (row < rows.decode_rows && rows.sequences[row] < 0)) return;
  Bf16* out = static_cast<Bf16*>(args.out.data) + row * args.out.stride + head * args.head_dim + col;
  Chunk gates;
  Chunk values;
  LoadChunk(HeadOf(args, row, head) + args.head_dim + col, whole, args.head_dim - col, gates);
  LoadChunk(out, whole, args.head_dim - col, values);
#pragma unroll
  for (int i = 0; i < kChunk; ++i) values[i] *= Sigmoid(gates[i]);
  StoreChunk(out, whole, args.head_dim - col, values);
}

}  // namespace

void GateOutput(Context& context, const AttentionRows& rows, const AttentionArgs& args) {
  Launch(context, "gate_output", GateKernel, ThreadPerChunk(int64_t{rows.rows} * args.heads, args.head_dim), rows, args,
         HasWholeChunks(args.qkv) && HasWholeChunks(args.out) && args.head_dim % kChunk == 0);
}

void AppendAhead(Context& context, const AttentionRows& rows, const AttentionArgs& args) {
  const int first_row = rows.share_sequences ? 0 : rows.decode_rows;
  const int64_t values = int64_t{rows.rows - first_row} * (args.heads + 2 * args.kv_heads) * args.head_dim;
  Launch(context, "append_ahead", ForHeadWidth(args.head_dim, [](auto width) { return &AppendKernel<width()>; }),
         {Blocks(values, kThreads * 2 * kChunk), kThreads}, rows, args, first_row);
}

}  // namespace moiety::cuda::MOIETY_TIER
