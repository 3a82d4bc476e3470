// The gated norm, as a pass of its own. The blockDim.x threads of a row of a block take the
// outputs that are normalised together. A thread keeps its first chunk in registers, and reads any others twice.
#include <bit>

#include "kernels/cuda/common/recurrent/runs.cuh"

namespace moiety::cuda::MOIETY_TIER {
namespace {

constexpr int kThreads = 256;
constexpr int kFewestLanes = 16;

template <bool kWholeChunks>
__global__ void __launch_bounds__(kThreads)
    GatedNormKernel(const __grid_constant__ RecurrenceArgs args, const int32_t* sequences, int first_row) {
  __shared__ float sums[kThreads / kFewestLanes];
  LaunchDependents();
  const RecurrentShape& shape = args.shape;
  const int width = shape.norm_width();
  const int row = first_row + blockIdx.x;
  const int first = (blockIdx.y * blockDim.y + threadIdx.y) * width;
  const int end = first < shape.value_width() ? width : 0;
  Bf16* out = static_cast<Bf16*>(args.out.data) + row * args.out.stride + first;
  const Bf16* z =
      static_cast<const Bf16*>(args.x.data) + row * args.x.stride + shape.GateColumn(first / shape.value_dim);
  const float* weight = static_cast<const float*>(args.norm.data) + (shape.is_delta() ? 0 : first);
  WaitForInputs();
  if (sequences[row] < 0) return;

  // Returns the sum of the squares that the norm measures.
  const auto gate = [&](int col, Chunk& values) {
    Chunk gates;
    Chunk weights;
    LoadChunk(out + col, kWholeChunks, width - col, values);
    LoadChunk(z + col, kWholeChunks, width - col, gates);
    LoadChunk(weight + col, kWholeChunks, width - col, weights);
    float sum = 0;
#pragma unroll
    for (int i = 0; i < kChunk; ++i) {
      const float gated = values[i] * Silu(gates[i]);
      const float measured = shape.is_delta() ? values[i] : gated;
      sum = fmaf(measured, measured, sum);
      values[i] = gated * weights[i];
    }
    return sum;
  };
  const int own = threadIdx.x * kChunk;
  const int step = blockDim.x * kChunk;
  Chunk values;
  float sum = own < end ? gate(own, values) : 0;
#pragma unroll 1
  for (int col = own + step; col < end; col += step) {
    Chunk more;
    sum += gate(col, more);
  }
  sum = WarpSum<kFewestLanes>(sum);
  if (const int parts = blockDim.x / kFewestLanes; parts > 1) {
    sums[threadIdx.y * parts + threadIdx.x / kFewestLanes] = sum;
    __syncthreads();
    sum = 0;
    for (int part = 0; part < parts; ++part) sum += sums[threadIdx.y * parts + part];
  }
  const float factor = rsqrtf(__fdividef(sum, width) + args.eps);
#pragma unroll 1
  for (int col = own; col < end; col += step) {
    if (col != own) gate(col, values);
#pragma unroll
    for (float& value : values) value *= factor;
    StoreChunk(out + col, kWholeChunks, width - col, values);
  }
}

}  // namespace

void ApplyGatedNorm(Context& context, const AttentionRows& rows, int first_row, const RecurrenceArgs& args) {
  const RecurrentShape& shape = args.shape;
  const bool whole = HasWholeChunks(args.x) && HasWholeChunks(args.out) && HasWholeChunks(args.norm) &&
                     (shape.key_dim | shape.value_dim) % kChunk == 0;
  const auto lanes = std::clamp<unsigned>(std::bit_ceil(Blocks(shape.norm_width(), kChunk)), kFewestLanes, kThreads);
  const dim3 grid = {Blocks(rows.rows - first_row), Blocks(shape.value_width() / shape.norm_width(), kThreads / lanes)};
  Launch(context, "gated_norm", whole ? GatedNormKernel<true> : GatedNormKernel<false>,
         {grid, {lanes, kThreads / lanes}}, args, rows.sequences, first_row);
}

}  // namespace moiety::cuda::MOIETY_TIER
