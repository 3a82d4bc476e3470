// Backend::MixStreams (hyper-connections) on a GPU, in two kernels. kernels/stream_args.h has the formulas and terms.
//
// 1. JoinStreamsKernel adds the update to the streams. A block takes a tile of rows and a slice of 128 hidden columns,
//    so that even a single token reads `fn` on many multiprocessors. It writes its slice's share of the product of `fn`
//    with the streams, and of their sum of squares.
// 2. CollapseStreamsKernel has a block for each row. It adds up the shares to get the "mixes" (m in the formulas,
//    scaled and offset), and from those computes the output and the next joins.
//
// The slices are fixed, so a row's result does not depend on the other rows.
#include "kernels/cuda/common/chunks.cuh"
#include "kernels/cuda/common/ops.h"
#include "kernels/stream_args.h"

namespace moiety::cuda::MOIETY_TIER {
namespace {

constexpr int kMostMixes = kMostStreams * (kMostStreams + 2);
constexpr int kSquares = kMostMixes;  // A share has kWarpSize sums: the mixes, then the sum of squares at this index.
constexpr int kSliceCols = 128;
constexpr int kSliceWarps = kSliceCols / kWarpSize;
constexpr int kMostTileRows = 32;
constexpr int kMostCollapseThreads = 1024;
static_assert(kSquares < kWarpSize && kMostStreams == 4);

template <typename T>
__device__ __forceinline__ T* StartOf(const View& view, int64_t row) {
  return static_cast<T*>(view.data) + row * view.stride;
}

// Does kWarpSize reductions at once: lane l returns the sum of values[l] over the warp.
template <int kCount = kWarpSize>
__device__ __forceinline__ float SumToLanes(float (&values)[kWarpSize]) {
  if constexpr (kCount == 1) {
    return values[0];
  } else {
    constexpr int kHalf = kCount / 2;
    const bool upper = (threadIdx.x & kHalf) != 0;
#pragma unroll
    for (int i = 0; i < kHalf; ++i) {
      const float kept = upper ? values[i + kHalf] : values[i];
      const float given = upper ? values[i] : values[i + kHalf];
      values[i] = kept + __shfl_xor_sync(kAllLanes, given, kHalf);
    }
    return SumToLanes<kHalf>(values);
  }
}

// A thread takes one hidden column of every stream, and keeps that column of `fn` in registers for all the tile's rows.
// `shares` is [rows, slices, kWarpSize].
__global__ void __launch_bounds__(kSliceCols)
    JoinStreamsKernel(MixStreamsArgs args, int n, int tile_rows, float* shares) {
  __shared__ float joins[kMostTileRows][kMostStreams + 1][kMostStreams];  // The rows of C, then post.
  __shared__ float warp_sums[kMostTileRows][kSliceWarps][kWarpSize];
  LaunchDependents();
  const int hidden = static_cast<int>(args.update.cols);
  const int col = blockIdx.y * kSliceCols + threadIdx.x;
  const int live = col < hidden ? n : 0;
  const int64_t first = static_cast<int64_t>(blockIdx.x) * tile_rows;
  const int rows = min(tile_rows, static_cast<int>(args.update.rows - first));
  float fn[kMostMixes][kMostStreams];
#pragma unroll
  for (int m = 0; m < kMostMixes; ++m) {
#pragma unroll
    for (int j = 0; j < kMostStreams; ++j) {
      fn[m][j] = m < args.fn.rows && j < live ? StartOf<const float>(args.fn, m)[j * hidden + col] : 0.0F;
    }
  }
  WaitForInputs();

  float next[kMostStreams + 1];  // The streams, then the update.
  const auto fetch = [&](int64_t row) {
#pragma unroll
    for (int j = 0; j < kMostStreams; ++j) next[j] = j < live ? StartOf<float>(args.streams, row)[j * hidden + col] : 0;
    next[kMostStreams] = live > 0 ? ToFloat(StartOf<Bf16>(args.update, row)[col]) : 0;
  };
  fetch(first);
  for (int at = threadIdx.x; at < rows * (kMostStreams + 1) * kMostStreams; at += kSliceCols) {
    const int i = at % kMostStreams;
    const int j = at / kMostStreams % (kMostStreams + 1);
    const int r = at / (kMostStreams * (kMostStreams + 1));
    const bool post = j == kMostStreams;
    float weight = 0;
    if (i < n && (j < n || post)) {
      weight = args.joins.data != nullptr ? StartOf<float>(args.joins, first + r)[post ? i : n + j * n + i]
                                          : (post || i == j ? 1.0F : 0.0F);
    }
    joins[r][j][i] = weight;
  }
  __syncthreads();

  for (int r = 0; r < rows; ++r) {
    float x[kMostStreams] = {};
#pragma unroll
    for (int j = 0; j <= kMostStreams; ++j) {
#pragma unroll
      for (int i = 0; i < kMostStreams; ++i) x[i] = fmaf(joins[r][j][i], next[j], x[i]);
    }
    if (r + 1 < rows) fetch(first + r + 1);
    float sums[kWarpSize] = {};
#pragma unroll
    for (int i = 0; i < kMostStreams; ++i) {
      if (i < live) StartOf<float>(args.streams, first + r)[i * hidden + col] = x[i];
      sums[kSquares] = fmaf(x[i], x[i], sums[kSquares]);
#pragma unroll
      for (int m = 0; m < kMostMixes; ++m) sums[m] = fmaf(fn[m][i], x[i], sums[m]);
    }
    warp_sums[r][threadIdx.x / kWarpSize][threadIdx.x % kWarpSize] = SumToLanes(sums);
  }
  __syncthreads();
  for (int r = threadIdx.x / kWarpSize; r < rows; r += kSliceWarps) {
    float sum = 0;
#pragma unroll
    for (const auto& sums : warp_sums[r]) sum += sums[threadIdx.x % kWarpSize];
    shares[((first + r) * gridDim.y + blockIdx.y) * kWarpSize + threadIdx.x % kWarpSize] = sum;
  }
}

__device__ __forceinline__ float Logistic(float x) { return 1 / (1 + expf(-x)); }

// Writes the row's next joins, with one warp in which lane i holds mix i. For Sinkhorn's iteration, lane 4j + i of each
// half of the warp holds C[j][i].
__device__ __forceinline__ void WriteJoins(const MixStreamsArgs& args, int n, float mix) {
  const int lane = threadIdx.x % kWarpSize;
  const int i = lane % kMostStreams;
  const int j = lane / kMostStreams % kMostStreams;
  const bool live = i < n && j < n;
  float* joins = StartOf<float>(args.next_joins, blockIdx.x);
  if (lane >= n && lane < 2 * n) joins[lane - n] = 2 * Logistic(mix);

  const float logit = __shfl_sync(kAllLanes, mix, live ? 2 * n + j * n + i : 0);
  const float top = WarpMax<kMostStreams>(live ? logit : -INFINITY);
  float value = live ? expf(logit - top) : 0;
  const float total = WarpSum<kMostStreams>(value);
  value = live ? value / total + args.mix_eps : 0;
  const auto divide = [&](int step) {
    float sum = value + __shfl_xor_sync(kAllLanes, value, step);
    sum += __shfl_xor_sync(kAllLanes, sum, 2 * step);
    value = live ? __fdividef(value, sum + args.mix_eps) : 0;
  };
  divide(kMostStreams);
  for (int round = 1; round < args.iterations; ++round) {
    divide(1);
    divide(kMostStreams);
  }
  if (live && lane < kMostStreams * kMostStreams) joins[n + j * n + i] = value;
}

// Every warp computes the row's mixes for itself, one in each lane. The last warp then writes the next joins, while the
// others take the weighted sum of the streams and normalise it.
__global__ void __launch_bounds__(kMostCollapseThreads)
    CollapseStreamsKernel(MixStreamsArgs args, int n, bool whole, int slices, const float* shares) {
  __shared__ float warp_sums[kMostCollapseThreads / kWarpSize];
  LaunchDependents();
  const int hidden = static_cast<int>(args.update.cols);
  const int lane = threadIdx.x % kWarpSize;
  const int workers = blockDim.x - kWarpSize;
  const bool mixes = lane < args.fn.rows;
  const float scale = mixes ? StartOf<const float>(args.scale, 0)[min(lane / n, 2)] : 0;
  const float base = mixes ? StartOf<const float>(args.base, 0)[lane] : 0;
  WaitForInputs();

  float product = 0;
  shares += static_cast<int64_t>(blockIdx.x) * slices * kWarpSize + lane;
#pragma unroll 16
  for (int slice = 0; slice < slices; ++slice) product += shares[slice * kWarpSize];
  const float mean_square = __shfl_sync(kAllLanes, product, kSquares) / static_cast<float>(n * hidden);
  const float mix = fmaf(product * rsqrtf(mean_square + args.eps), scale, base);
  if (threadIdx.x >= workers) {
    if (args.next_joins.data != nullptr) WriteJoins(args, n, mix);
    return;
  }

  float pre[kMostStreams];
#pragma unroll
  for (int j = 0; j < kMostStreams; ++j) pre[j] = Logistic(__shfl_sync(kAllLanes, mix, j)) + args.mix_eps;
  const auto collapse = [&](int col, Chunk& values) {
#pragma unroll
    for (float& value : values) value = 0;
#pragma unroll
    for (int j = 0; j < kMostStreams; ++j) {
      Chunk x = {};
      if (j < n) LoadChunk(StartOf<float>(args.streams, blockIdx.x) + j * hidden + col, whole, hidden - col, x);
#pragma unroll
      for (int i = 0; i < kChunk; ++i) values[i] = fmaf(pre[j], x[i], values[i]);
    }
  };
  // A thread keeps its last chunk in registers for the second pass, and computes any others twice.
  Chunk values;
  float squares = 0;
  int col = threadIdx.x * kChunk;
  for (; col < hidden; col += workers * kChunk) {
    collapse(col, values);
#pragma unroll
    for (const float value : values) squares = fmaf(value, value, squares);
  }
  squares = WarpSum(squares);
  if (lane == 0) warp_sums[threadIdx.x / kWarpSize] = squares;
  asm volatile("bar.sync 1, %0;" ::"r"(workers) : "memory");
  squares = WarpSum(lane < workers / kWarpSize ? warp_sums[lane] : 0.0F);
  const float factor = rsqrtf(squares / static_cast<float>(hidden) + args.eps);
  for (bool kept = true; (col -= workers * kChunk) >= 0; kept = false) {
    if (!kept) collapse(col, values);
    Chunk weights;
    LoadChunk(StartOf<const Bf16>(args.weight, 0) + col, whole, hidden - col, weights);
#pragma unroll
    for (int i = 0; i < kChunk; ++i) values[i] = values[i] * factor * weights[i];
    StoreChunk(StartOf<Bf16>(args.out, blockIdx.x) + col, whole, hidden - col, values);
  }
}

}  // namespace

void MixStreams(Context& context, const MixStreamsArgs& args) {
  const int64_t rows = args.update.rows;
  const int64_t hidden = args.update.cols;
  if (rows == 0) return;
  const int n = static_cast<int>(args.streams.cols / hidden);
  const int slices = static_cast<int>(CeilDiv(hidden, kSliceCols));
  // Tall tiles read `fn` less often, and short ones keep more multiprocessors busy.
  const int tile_rows = std::clamp<int>(CeilDiv(rows * slices, 2 * context.multiprocessors()), 1, kMostTileRows);
  Scratch scratch(context);
  float* shares = scratch.Take<float>(rows * slices * kWarpSize);
  Launch(context, "join_streams", JoinStreamsKernel, {{Blocks(rows, tile_rows), Blocks(slices)}, kSliceCols}, args, n,
         tile_rows, shares);
  const bool whole = HasWholeChunks(args.streams) && HasWholeChunks(args.weight) && HasWholeChunks(args.out);
  const int64_t threads =
      std::min<int64_t>(RoundUp(CeilDiv(hidden, kChunk), kWarpSize) + kWarpSize, kMostCollapseThreads);
  Launch(context, "collapse_streams", CollapseStreamsKernel, {Blocks(rows), Blocks(threads)}, args, n, whole, slices,
         shares);
}

}  // namespace moiety::cuda::MOIETY_TIER
