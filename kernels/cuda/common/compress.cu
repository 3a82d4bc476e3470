// Backend::RotateHeads and Backend::Compress on a GPU. kernels/compress_args.h has the formulas.
//
// RotateHeads has a warp for each head of each row. Compress is two kernels: the first appends the rows to the cache of
// recent tokens, and the second pools each block of tokens that is now complete into one entry.
#include "kernels/compress_args.h"
#include "kernels/cuda/common/chunks.cuh"
#include "kernels/cuda/common/ops.h"

namespace moiety::cuda::MOIETY_TIER {
namespace {

constexpr int kRotateWarps = 8;
constexpr int kMostPoolThreads = 512;
constexpr int kTokensInFlight = 8;

struct RowPlaces {
  const int32_t* sequences;
  const int32_t* positions;
};

__device__ __forceinline__ Bf16* Bf16Row(const View& view, int64_t row) {
  return static_cast<Bf16*>(view.data) + row * view.stride;
}

// Applies RoPE to x and y, which are channels `col` and `col` + 1 of `width`, if they are among the last channels that
// it covers.
__device__ __forceinline__ void RotatePair(const Rope& rope, int position, bool backwards, int col, int width, float& x,
                                           float& y) {
  const int pairs = static_cast<int>(rope.table.cols) / 2;
  const int pair = pairs - (width - col) / 2;
  if (pair < 0 || pair >= pairs) return;
  const float* angles = static_cast<const float*>(rope.table.data) + position * rope.table.stride;
  const float cosine = angles[pair];
  const float sine = backwards ? -angles[pairs + pair] : angles[pairs + pair];
  const float rotated = fmaf(x, cosine, -y * sine);
  y = fmaf(y, cosine, x * sine);
  x = rotated;
}

// A warp takes one head of one row. `whole` says that all chunks are complete and aligned.
__global__ void __launch_bounds__(kRotateWarps* kWarpSize)
    RotateHeadsKernel(RowPlaces places, RotateHeadsArgs args, int heads, bool whole) {
  LaunchDependents();
  const int index = blockIdx.x * kRotateWarps + threadIdx.x / kWarpSize;
  const int row = index / heads;
  const int dim = args.head_dim;
  const int lane_col = threadIdx.x % kWarpSize * kChunk;
  WaitForInputs();
  if (row >= args.x.rows) return;
  const int sequence = places.sequences[row];
  const int position = places.positions[row];
  if (sequence < 0) return;
  Bf16* from = Bf16Row(args.x, row) + index % heads * dim;
  Bf16* to =
      args.cache.entries.data == nullptr ? from : Bf16Row(args.cache.entries, args.cache.RowOf(sequence, position));

  float factor = 1;
  if (args.eps > 0) {
    float squares = 0;
#pragma unroll 2
    for (int col = lane_col; col < dim; col += kWarpSize * kChunk) {
      Chunk values;
      LoadChunk(from + col, whole, dim - col, values);
#pragma unroll
      for (const float value : values) squares = fmaf(value, value, squares);
    }
    factor = rsqrtf(WarpSum(squares) / static_cast<float>(dim) + args.eps);
  }
  // In place and without a norm, the chunks before the rotated channels need no work.
  const int unchanged =
      args.eps > 0 || to != from ? 0 : (dim - static_cast<int>(args.rope.table.cols)) / kChunk * kChunk;
  for (int col = unchanged + lane_col; col < dim; col += kWarpSize * kChunk) {
    Chunk values;
    Chunk weights = {1, 1, 1, 1, 1, 1, 1, 1};
    LoadChunk(from + col, whole, dim - col, values);
    if (args.weight.data != nullptr) LoadChunk(Bf16Row(args.weight, 0) + col, whole, dim - col, weights);
#pragma unroll
    for (int i = 0; i < kChunk; ++i) values[i] = values[i] * factor * weights[i];
#pragma unroll
    for (int i = 0; i < kChunk; i += 2) {
      RotatePair(args.rope, position, args.backwards, col + i, dim, values[i], values[i + 1]);
    }
    StoreChunk(to + col, whole, dim - col, values);
  }
}

__global__ void AppendRecentKernel(RowPlaces places, View x, PagedEntries recent, bool whole) {
  LaunchDependents();
  const ChunkPlace place = PlaceOfThread(x.cols);
  const int count = static_cast<int>(x.cols - place.col);
  WaitForInputs();
  if (place.row >= x.rows || places.sequences[place.row] < 0) return;
  const int entry = recent.RowOf(places.sequences[place.row], places.positions[place.row]);
  Chunk values;
  LoadChunk(Bf16Row(x, place.row) + place.col, whole, count, values);
  StoreChunk(Bf16Row(recent.entries, entry) + place.col, whole, count, values);
}

// A thread block takes one row, and exits unless that row ends a block of tokens. A thread takes one channel, and
// computes its softmax online, kTokensInFlight tokens at a time. Shared memory holds the entry, and then the row of
// `recent` for each pooled token.
__global__ void __launch_bounds__(kMostPoolThreads) PoolKernel(RowPlaces places, CompressArgs args) {
  extern __shared__ float pool_memory[];
  __shared__ float warp_sums[kMostPoolThreads / kWarpSize];
  LaunchDependents();
  const int width = static_cast<int>(args.pooled.entries.cols);
  const int ratio = args.pooled.tokens_per_entry;
  int* token_rows = reinterpret_cast<int*>(pool_memory + width);
  WaitForInputs();
  const int sequence = places.sequences[blockIdx.x];
  const int end = places.positions[blockIdx.x] + 1;
  if (sequence < 0 || end % ratio != 0) return;
  const int tokens = min(args.pooled_tokens(), end);
  for (int t = threadIdx.x; t < tokens; t += blockDim.x) token_rows[t] = args.recent.RowOf(sequence, end - tokens + t);
  __syncthreads();

  float squares = 0;
  for (int col = threadIdx.x; col < width; col += blockDim.x) {
    float top = -INFINITY;
    float total = 0;
    float sum = 0;
    for (int first = 0; first < tokens; first += kTokensInFlight) {
      float a[kTokensInFlight];
      float z[kTokensInFlight];
      float raised = top;
#pragma unroll
      for (int i = 0; i < kTokensInFlight; ++i) {
        const int t = min(first + i, tokens - 1);
        const bool own_block = t >= tokens - ratio;
        const int at = args.overlaps() && own_block ? width + col : col;
        const int within = own_block ? t - (tokens - ratio) : t;
        const Bf16* kept = Bf16Row(args.recent.entries, token_rows[t]) + at;
        const float bias = static_cast<const float*>(args.position_bias.data)[within * args.position_bias.stride + at];
        a[i] = ToFloat(*kept);
        z[i] = ToFloat(kept[args.position_bias.cols]) + bias;
        raised = fmaxf(raised, z[i]);
      }
      const float decay = __expf(top - raised);
      top = raised;
      total *= decay;
      sum *= decay;
#pragma unroll
      for (int i = 0; i < kTokensInFlight; ++i) {
        const float share = first + i < tokens ? __expf(z[i] - top) : 0.0F;
        total += share;
        sum = fmaf(share, a[i], sum);
      }
    }
    const float mean = sum / total;
    pool_memory[col] = mean;
    squares = fmaf(mean, mean, squares);
  }
  const unsigned lane = threadIdx.x % kWarpSize;
  squares = WarpSum(squares);
  if (lane == 0) warp_sums[threadIdx.x / kWarpSize] = squares;
  __syncthreads();
  squares = WarpSum(lane < blockDim.x / kWarpSize ? warp_sums[lane] : 0.0F);

  const float factor = rsqrtf(squares / static_cast<float>(width) + args.eps);
  const Bf16* weight = Bf16Row(args.weight, 0);
  Bf16* entry = Bf16Row(args.pooled.entries, args.pooled.RowOf(sequence, end / ratio - 1));
  for (int col = 2 * threadIdx.x; col < width; col += 2 * blockDim.x) {
    float x = pool_memory[col] * factor * ToFloat(weight[col]);
    float y = pool_memory[col + 1] * factor * ToFloat(weight[col + 1]);
    RotatePair(args.rope, end - ratio, false, col, width, x, y);
    entry[col] = ToBf16(x);
    entry[col + 1] = ToBf16(y);
  }
}

}  // namespace

void RotateHeads(Context& context, const AttentionBatch& batch, const RotateHeadsArgs& args) {
  const int heads = static_cast<int>(args.x.cols / args.head_dim);
  const bool whole = args.head_dim % kChunk == 0 && HasWholeChunks(args.x) && HasWholeChunks(args.weight) &&
                     HasWholeChunks(args.cache.entries);
  Launch(context, "rotate_heads", RotateHeadsKernel,
         {Blocks(args.x.rows * heads, kRotateWarps), kRotateWarps * kWarpSize}, {batch.sequences, batch.positions},
         args, heads, whole);
}

void Compress(Context& context, const AttentionBatch& batch, const CompressArgs& args) {
  const RowPlaces places = {batch.sequences, batch.positions};
  Launch(context, "append_recent", AppendRecentKernel, ThreadPerChunk(args.x.rows, args.x.cols), places, args.x,
         args.recent, HasWholeChunks(args.x) && HasWholeChunks(args.recent.entries));
  const int64_t width = args.pooled.entries.cols;
  const int64_t threads = std::min<int64_t>(RoundUp(width, kWarpSize), kMostPoolThreads);
  const int shared_bytes = static_cast<int>((width + args.pooled_tokens()) * sizeof(float));
  Launch(context, "pool_block", PoolKernel, {Blocks(args.x.rows), Blocks(threads), shared_bytes}, places, args);
}

}  // namespace moiety::cuda::MOIETY_TIER
