// A norm of a few rows inside the kernel of the product that follows it, which saves a launch and a trip through global
// memory. Every block normalises all rows into its shared memory. After all have read x, one stores the outputs.
#pragma once

#include "kernels/cuda/common/chunks.cuh"
#include "kernels/cuda/common/gemm/skinny.cuh"

namespace moiety::cuda::MOIETY_TIER {

inline constexpr int kMostNormWarps = 16;

// NormArgs as a kernel takes it. Without rows it stands for no norm.
struct FusedNorm {
  // Has no rows if `args` is null, or if a block of `warps` warps is too small for it. Each thread takes one chunk of 8
  // values, and no warp spans two rows.
  FusedNorm(const NormArgs* args, int warps) {
    if (args == nullptr || args->reduce != nullptr) return;
    const int64_t row_warps = CeilDiv(args->x.cols, kChunk * kWarpSize);
    if (args->x.rows > kSkinnyTokens || args->x.rows * row_warps > warps) return;
    for (const View& view : {args->x, args->residual, args->weight, args->out}) {
      if (!HasWholeChunks(view)) return;
    }
    x = args->x.as<Bf16>();
    residual = args->residual.as<float>();
    weight = args->weight.as<Bf16>();
    out = args->out.as<Bf16>();
    x_stride = args->x.stride;
    residual_stride = args->residual.stride;
    out_stride = args->out.stride;
    rows = static_cast<int>(args->x.rows);
    cols = static_cast<int>(args->x.cols);
    warps_per_row = static_cast<int>(row_warps);
    x_scale = args->residual ? args->x_scale : 1;
    inverse_cols = 1.0F / static_cast<float>(cols);
    eps = args->eps;
    weight_offset = args->weight_offset;
  }

  const Bf16* x = nullptr;
  float* residual = nullptr;
  const Bf16* weight = nullptr;
  Bf16* out = nullptr;
  int64_t x_stride = 0;
  int64_t residual_stride = 0;
  int64_t out_stride = 0;
  int rows = 0;
  int cols = 0;
  int warps_per_row = 0;
  float x_scale = 0;
  float inverse_cols = 0;
  float eps = 0;
  float weight_offset = 0;
};

// One chunk of what is normalised: x, or the residual with x added.
class NormInput {
 public:
  __device__ NormInput(const FusedNorm& norm, int row, int col)
      : x_at_(norm.x + row * norm.x_stride + col),
        residual_at_(norm.residual != nullptr ? norm.residual + row * norm.residual_stride + col : nullptr) {}

  // Starts the loads. Without this call the chunk is zeros.
  __device__ __forceinline__ void Load() {
    x_ = *reinterpret_cast<const uint4*>(x_at_);
    if (residual_at_ != nullptr) LoadChunk(residual_at_, true, kChunk, residual_);
  }
  __device__ __forceinline__ void Get(const FusedNorm& norm, Chunk& values) const {
    Unpack8(x_, values);
#pragma unroll
    for (int i = 0; i < kChunk; ++i) values[i] = fmaf(norm.x_scale, values[i], residual_[i]);
  }
  __device__ __forceinline__ void StoreResidual(const FusedNorm& norm) const {
    Chunk values;
    Get(norm, values);
    if (residual_at_ != nullptr) StoreChunk(residual_at_, true, kChunk, values);
  }

 private:
  const Bf16* x_at_;
  float* residual_at_;
  uint4 x_ = {};
  Chunk residual_ = {};
};

// Waits for the kernel's inputs, and writes the normalised rows to shared memory, `pitch` bytes apart. The whole block
// must call, and must then synchronise before it reads them. `meanwhile` runs while the inputs are on their way.
template <typename Meanwhile>
__device__ __forceinline__ void NormIntoShared(const FusedNorm& norm, char* rows, int pitch, Meanwhile meanwhile) {
  // Sums of squares, by row and warp. The entry of a warp that works on another row stays zero.
  __shared__ __align__(16) float squares[kSkinnyTokens][kMostNormWarps];
  if (threadIdx.x < kSkinnyTokens * kMostNormWarps)
    squares[threadIdx.x / kMostNormWarps][threadIdx.x % kMostNormWarps] = 0;
  const int row = static_cast<unsigned>(Warp()) / norm.warps_per_row;
  const int col = (threadIdx.x - row * norm.warps_per_row * kWarpSize) * kChunk;
  const bool works = row < norm.rows && col < norm.cols;
  NormInput input(norm, row, col);
  const uint4 weights = works ? *reinterpret_cast<const uint4*>(norm.weight + col) : uint4{};
  __syncthreads();
  WaitForInputs();
  if (works) input.Load();
  meanwhile();

  Chunk values;
  input.Get(norm, values);
  float sum = 0;
#pragma unroll
  for (const float value : values) sum = fmaf(value, value, sum);
  sum = WarpSum(sum);
  if (works && Lane() == 0) squares[row][Warp()] = sum;
  __syncthreads();
  if (!works) return;
  sum = 0;
#pragma unroll
  for (int i = 0; i < kMostNormWarps; i += 4) {
    const float4 four = *reinterpret_cast<const float4*>(&squares[row][i]);
    sum += (four.x + four.y) + (four.z + four.w);
  }
  const float factor = rsqrtf(fmaf(sum, norm.inverse_cols, norm.eps));
  Chunk scales;
  Unpack8(weights, scales);
#pragma unroll
  for (int i = 0; i < kChunk; ++i) values[i] = values[i] * factor * (scales[i] + norm.weight_offset);
  *reinterpret_cast<uint4*>(rows + row * pitch + col * sizeof(Bf16)) = Pack8(values);
}

// Stores one row's new residual, and its result `normed`. The work is shared by `threads` callers, numbered by
// `thread`.
__device__ __forceinline__ void StoreNorm(const FusedNorm& norm, int row, const char* normed, int thread, int threads) {
  const int step = threads * kChunk;
#pragma unroll 1
  for (int base = thread * kChunk; base < norm.cols; base += 2 * step) {
    NormInput inputs[2] = {{norm, row, base}, {norm, row, base + step}};
    inputs[0].Load();
    if (base + step < norm.cols) inputs[1].Load();
#pragma unroll
    for (int i = 0, col = base; i < 2 && col < norm.cols; ++i, col += step) {
      inputs[i].StoreResidual(norm);
      *reinterpret_cast<uint4*>(norm.out + row * norm.out_stride + col) =
          *reinterpret_cast<const uint4*>(normed + col * sizeof(Bf16));
    }
  }
}

}  // namespace moiety::cuda::MOIETY_TIER
