// Prepares the indexer's keys and queries: a block for each row.
#include "kernels/cuda/attention/attention.h"
#include "kernels/cuda/attention/heads.cuh"

namespace moiety::cuda {
namespace {

constexpr int kThreads = 512;

__global__ void __launch_bounds__(kThreads) IndexKeysKernel(Rows rows, IndexKeysArgs args) {
  LaunchDependents();
  WaitForInputs();
  const int row = blockIdx.x;
  const int sequence = rows.sequences[row];
  if (sequence < 0) return;
  const int position = rows.positions[row];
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

  if (threadIdx.x >= kWarpSize) {
    Bf16* queries = static_cast<Bf16*>(args.queries.data) + row * args.queries.stride;
    const int count = static_cast<int>(args.queries.cols) / dim * pairs;
    for (int i = threadIdx.x - kWarpSize; i < count; i += kThreads - kWarpSize) {
      Bf16* head = queries + i / pairs * dim;
      put_rotated(
          i % pairs, [&](int col) { return ToFloat(head[col]); }, head);
    }
    return;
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
  Launch(context, "index_keys", IndexKeysKernel, {Blocks(args.keys.rows), kThreads}, Rows(batch), args);
}

}  // namespace moiety::cuda
