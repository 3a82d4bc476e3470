// Backend::AppendIndexKeys on a GPU: LayerNorm and RoPE for the indexer's key, which goes to its cache, and RoPE for
// its queries. Each thread takes two values of one row. The row's first `key_threads` threads take the key, and each of
// the others takes one RoPE pair of a query head. Whatever does not depend on earlier kernels is read before the wait.
#include "kernels/cuda/common/attention/attention.h"
#include "kernels/cuda/common/attention/heads.cuh"

namespace moiety::cuda::MOIETY_TIER {
namespace {

constexpr int kThreads = 256;

// The mean of a key, and the inverse of its standard deviation. The whole warp must call.
__device__ __forceinline__ float2 Moments(const Bf16* key, int dim, float eps) {
  constexpr int kInFlight = 4;
  const auto sum_of = [&](const auto& term) {
    float sum = 0;
#pragma unroll 1
    for (int first = threadIdx.x % kWarpSize; first < dim; first += kInFlight * kWarpSize) {
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        const float value = ToFloat(key[min(first + i * kWarpSize, dim - 1)]);
        sum += first + i * kWarpSize < dim ? term(value) : 0.0F;
      }
    }
    return WarpSum(sum) / dim;
  };
  const float mean = sum_of([](float value) { return value; });
  return {mean, rsqrtf(sum_of([mean](float value) { return (value - mean) * (value - mean); }) + eps)};
}

__global__ void __launch_bounds__(kThreads) IndexKeysKernel(AttentionRows rows, IndexKeysArgs args, int key_threads) {
  LaunchDependents();
  const int row = blockIdx.x;
  const int sequence = ReadIndex(rows.sequences + row);
  const int position = ReadIndex(rows.positions + row);
  if (sequence < 0) return WaitForInputs();
  const int dim = static_cast<int>(args.keys.cols);
  const int pairs = static_cast<int>(args.rope.table.cols / 2);
  const int thread = blockIdx.y * kThreads + threadIdx.x;
  const bool of_key = thread < key_threads;
  const int pair = of_key ? thread : (thread - key_threads) % pairs;
  // Beyond the channels that RoPE covers, a thread takes two neighbours and rotates them by 0. If `dim` is odd, the
  // last thread takes the last value twice.
  int2 at = {min(2 * pair, dim - 1), min(2 * pair + 1, dim - 1)};
  float2 turn = {1, 0};
  if (pair < pairs) {
    const float* angles = static_cast<const float*>(args.rope.table.data) + position * args.rope.table.stride;
    at = PairOf(args.rope, pair);
    turn = {angles[pair], angles[pairs + pair]};
  }
  const auto put = [&](float x, float y, Bf16* to) {
    Rotate(x, y, turn.x, turn.y);
    to[at.x] = ToBf16(x);
    to[at.y] = ToBf16(y);
  };

  if (!of_key) {
    const int first = (thread - key_threads) / pairs * dim;
    Bf16* head = static_cast<Bf16*>(args.queries.data) + row * args.queries.stride + first;
    WaitForInputs();
    if (first < args.queries.cols) put(ToFloat(head[at.x]), ToFloat(head[at.y]), head);
    return;
  }
  const auto* weight = static_cast<const Bf16*>(args.norm_weight.data);
  const auto* bias = static_cast<const float*>(args.norm_bias.data);
  const float2 weights = {ToFloat(weight[at.x]), ToFloat(weight[at.y])};
  const float2 biases = {bias[at.x], bias[at.y]};
  Bf16* entry = static_cast<Bf16*>(args.cache.entries.data) + ReadRowOf(args.cache, sequence, position) * dim;
  const Bf16* key = static_cast<const Bf16*>(args.keys.data) + row * args.keys.stride;
  WaitForInputs();
  const float2 values = {ToFloat(key[at.x]), ToFloat(key[at.y])};
  const auto [mean, factor] = Moments(key, dim, args.eps);
  if (2 * pair >= dim) return;
  put((values.x - mean) * factor * weights.x + biases.x, (values.y - mean) * factor * weights.y + biases.y, entry);
}

}  // namespace

void AppendIndexKeys(Context& context, const AttentionBatch& batch, const IndexKeysArgs& args) {
  const int key_threads = RoundUp(CeilDiv(args.keys.cols, 2), kWarpSize);
  const int64_t threads = key_threads + args.queries.cols / args.keys.cols * (args.rope.table.cols / 2);
  Launch(context, "index_keys", IndexKeysKernel, {{Blocks(args.keys.rows), Blocks(threads, kThreads)}, kThreads},
         AttentionRows(batch), args, key_threads);
}

}  // namespace moiety::cuda::MOIETY_TIER
