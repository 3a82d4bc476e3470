// Prepares the indexer's keys and queries: a warp for each row's key, and a thread for each pair of a query.
#include "kernels/cuda/attention/attention.h"
#include "kernels/cuda/attention/heads.cuh"

namespace moiety::cuda {
namespace {

constexpr int kThreads = 256;

// Brings the constants of a row into L2.
__device__ __forceinline__ void Prefetch(const IndexKeysArgs& args, int position) {
  constexpr int kLineBytes = 128;
  const auto lines = [](const void* from, int64_t bytes) {
#pragma unroll 1
    for (int at = 0; at < bytes; at += kLineBytes) PrefetchLine(static_cast<const char*>(from) + at);
  };
  lines(static_cast<const float*>(args.rope.table.data) + position * args.rope.table.stride, args.rope.table.cols * 4);
  lines(args.norm_weight.data, args.keys.cols * 2);
  lines(args.norm_bias.data, args.keys.cols * 4);
}

__global__ void __launch_bounds__(kThreads) IndexKeysKernel(Rows rows, IndexKeysArgs args) {
  LaunchDependents();
  const int row = blockIdx.x;
  const int sequence = ReadIndex(rows.sequences + row);
  const int position = ReadIndex(rows.positions + row);
  if (threadIdx.x == 0 && blockIdx.y == 0 && sequence >= 0) Prefetch(args, position);
  __syncwarp();
  WaitForInputs();
  if (sequence < 0) return;
  const int dim = static_cast<int>(args.keys.cols);
  const int pairs = static_cast<int>(args.rope.table.cols / 2);
  const auto put_rotated = [&](int pair, const auto& read, Bf16* to) {
    const int2 at = PairOf(args.rope, pair);
    float x = read(at.x);
    float y = read(at.y);
    RotatePair(args.rope, position, pair, x, y);
    to[at.x] = ToBf16(x);
    to[at.y] = ToBf16(y);
  };

  if (const int i = static_cast<int>(blockIdx.y * kThreads + threadIdx.x) - kWarpSize; i >= 0) {
    if (i / pairs * dim >= args.queries.cols) return;
    Bf16* head = static_cast<Bf16*>(args.queries.data) + row * args.queries.stride + i / pairs * dim;
    const auto stored = [&](int col) { return ToFloat(head[col]); };
    return put_rotated(i % pairs, stored, head);
  }

  const Bf16* key = static_cast<const Bf16*>(args.keys.data) + row * args.keys.stride;
  Bf16* entry = static_cast<Bf16*>(args.cache.entries.data) + int64_t{args.cache.RowOf(sequence, position)} * dim;
  float sum = 0;
  for (int i = threadIdx.x; i < dim; i += kWarpSize) sum += ToFloat(key[i]);
  const float mean = WarpSum(sum) / dim;
  float squares = 0;
  for (int i = threadIdx.x; i < dim; i += kWarpSize) squares += (ToFloat(key[i]) - mean) * (ToFloat(key[i]) - mean);
  const float factor = rsqrtf(WarpSum(squares) / dim + args.eps);
  const auto normalised = [&](int i) {
    return (ToFloat(key[i]) - mean) * factor * ToFloat(static_cast<const Bf16*>(args.norm_weight.data)[i]) +
           static_cast<const float*>(args.norm_bias.data)[i];
  };
  for (int pair = threadIdx.x; pair < pairs; pair += kWarpSize) put_rotated(pair, normalised, entry);
  for (int i = 2 * pairs + threadIdx.x; i < dim; i += kWarpSize) entry[i] = ToBf16(normalised(i));
}

}  // namespace

void AppendIndexKeys(Context& context, const AttentionBatch& batch, const IndexKeysArgs& args) {
  const int64_t threads = kWarpSize + args.queries.cols / args.keys.cols * (args.rope.table.cols / 2);
  Launch(context, "index_keys", IndexKeysKernel, {{Blocks(args.keys.rows), Blocks(threads, kThreads)}, kThreads},
         Rows(batch), args);
}

}  // namespace moiety::cuda
