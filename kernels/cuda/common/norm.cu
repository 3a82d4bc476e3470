// Backend::Norm on a GPU: RMSNorm, fused with the residual add. A block takes one row, and makes two passes over it:
// one for the mean square and one for the output. A thread keeps its first chunk of eight values in registers between
// the passes, so only rows wider than 8,192 are read twice.
#include "kernels/cuda/common/chunks.cuh"
#include "kernels/cuda/common/ops.h"

namespace moiety::cuda::MOIETY_TIER {
namespace {

constexpr int kMostThreads = 1024;

// kWhole does everything in one launch. With a reducer, kMeasure writes this rank's share of the mean squares, and
// kApply reads their sum after the all-reduce.
enum class Stage { kWhole, kMeasure, kApply };

__device__ __forceinline__ float BlockSum(float value) {
  __shared__ float warp_sums[kMostThreads / kWarpSize];
  const unsigned lane = threadIdx.x % kWarpSize;
  value = WarpSum(value);
  if (lane == 0) warp_sums[threadIdx.x / kWarpSize] = value;
  __syncthreads();
  return WarpSum(lane < blockDim.x / kWarpSize ? warp_sums[lane] : 0.0F);
}

template <bool kWholeChunks, bool kResidual>
__global__ void __launch_bounds__(kMostThreads) NormKernel(NormArgs args, Stage stage, float* mean_squares) {
  LaunchDependents();
  const int cols = static_cast<int>(args.x.cols);
  const int first = threadIdx.x * kChunk;
  const int step = blockDim.x * kChunk;
  const auto* weight = static_cast<const Bf16*>(args.weight.data);
  const auto* x = static_cast<const Bf16*>(args.x.data) + blockIdx.x * args.x.stride;
  auto* residual = static_cast<float*>(args.residual.data) + blockIdx.x * args.residual.stride;
  auto* out = static_cast<Bf16*>(args.out.data) + blockIdx.x * args.out.stride;

  Chunk weights = {};
  if (first < cols) LoadChunk(weight + first, kWholeChunks, cols - first, weights);
  WaitForInputs();

  float sum = 0;
  const auto measure = [&](int col, Chunk& values) {
    LoadChunk(x + col, kWholeChunks, cols - col, values);
    if constexpr (kResidual) {
      Chunk before;
      LoadChunk(residual + col, kWholeChunks, cols - col, before);
#pragma unroll
      for (int i = 0; i < kChunk; ++i) values[i] = fmaf(args.x_scale, values[i], before[i]);
      StoreChunk(residual + col, kWholeChunks, cols - col, values);
    }
#pragma unroll
    for (const float value : values) sum = fmaf(value, value, sum);
  };
  Chunk values = {};
  if (first < cols) measure(first, values);
#pragma unroll 1
  for (int col = first + step; col < cols; col += step) {
    Chunk more;
    measure(col, more);
  }

  const float mean_square = stage == Stage::kApply ? mean_squares[blockIdx.x] : BlockSum(sum) / cols;
  if (stage == Stage::kMeasure) {
    if (threadIdx.x == 0) mean_squares[blockIdx.x] = mean_square / args.ranks;
    return;
  }
  const float factor = rsqrtf(mean_square + args.eps);
#pragma unroll 1
  for (int col = first; col < cols; col += step) {
    if (col != first) {
      LoadChunk(weight + col, kWholeChunks, cols - col, weights);
      if constexpr (kResidual) {
        LoadChunk(residual + col, kWholeChunks, cols - col, values);
      } else {
        LoadChunk(x + col, kWholeChunks, cols - col, values);
      }
    }
#pragma unroll
    for (int i = 0; i < kChunk; ++i) values[i] = values[i] * factor * (weights[i] + args.weight_offset);
    StoreChunk(out + col, kWholeChunks, cols - col, values);
  }
}

}  // namespace

void Norm(Context& context, const NormArgs& args) {
  if (args.x.elements() == 0) return;
  const bool whole = HasWholeChunks(args.x) && HasWholeChunks(args.residual) && HasWholeChunks(args.weight) &&
                     HasWholeChunks(args.out);
  const auto kernel = args.residual ? (whole ? NormKernel<true, true> : NormKernel<false, true>)
                                    : (whole ? NormKernel<true, false> : NormKernel<false, false>);
  const int64_t threads = std::min<int64_t>(RoundUp(CeilDiv(args.x.cols, kChunk), kWarpSize), kMostThreads);
  const LaunchShape shape = {Blocks(args.x.rows), static_cast<unsigned>(threads)};
  if (args.reduce == nullptr) return Launch(context, "norm", kernel, shape, args, Stage::kWhole, nullptr);

  Scratch scratch(context);
  float* mean_squares = scratch.Take<float>(args.x.rows);
  Launch(context, "norm", kernel, shape, args, Stage::kMeasure, mean_squares);
  if (context.ok()) args.reduce->Sum(View::Dense(mean_squares, DType::kF32, args.x.rows, 1));
  Launch(context, "norm", kernel, shape, args, Stage::kApply, mean_squares);
}

}  // namespace moiety::cuda::MOIETY_TIER
