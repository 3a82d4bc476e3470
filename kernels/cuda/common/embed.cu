// Backend::Embed on a GPU. A block takes one row: it looks up the token's embedding and adds its adapter's term. If the
// adapter's A factor is sharded over ranks, an earlier kernel looks up this rank's part of it for an all-reduce.
#include "kernels/cuda/common/adapter.cuh"
#include "kernels/cuda/common/ops.h"

namespace moiety::cuda::MOIETY_TIER {
namespace {

constexpr int kThreads = 256;

// The row of this rank's table for the block's token, or -1 if another rank holds the token.
__device__ int64_t TableRow(const EmbedArgs& args) {
  const int64_t index = static_cast<int64_t>(args.tokens[blockIdx.x]) - args.first_token;
  return index >= 0 && index < args.table.values.rows ? index : -1;
}

// shrunk[0, count) = the token's row of A, scaled, and padded with zeros.
__device__ void Shrink(const LoraFactors& factors, int64_t table_row, int count, float* shrunk) {
  for (int i = threadIdx.x; i < count; i += kThreads) {
    const bool held = table_row >= 0 && i < factors.rank && factors.a != nullptr;
    shrunk[i] = held ? factors.scale * ToFloat(static_cast<const Bf16*>(factors.a)[table_row * factors.rank + i]) : 0;
  }
}

__global__ void ShrinkKernel(EmbedArgs args, float* shrunk) {
  LaunchDependents();
  WaitForInputs();
  const int64_t row = blockIdx.x;
  Shrink(FactorsOf(args.lora, row), TableRow(args), args.lora.max_rank, shrunk + row * args.lora.max_rank);
}

// `reduced` is [rows, max_rank], ShrinkKernel's output after the all-reduce. If it is null, this kernel does the shrink
// itself.
__global__ void EmbedKernel(EmbedArgs args, bool whole, const float* reduced) {
  __shared__ float shrunk[kMaxLoraRank];
  LaunchDependents();
  WaitForInputs();
  const int64_t row = blockIdx.x;
  const int64_t table_row = TableRow(args);
  const LoraFactors factors = FactorsOf(args.lora, row);
  if (reduced == nullptr) {
    Shrink(factors, table_row, factors.rank, shrunk);
  } else {
    for (int i = threadIdx.x; i < factors.rank; i += kThreads) shrunk[i] = reduced[row * args.lora.max_rank + i];
  }
  __syncthreads();

  const int cols = static_cast<int>(args.out.cols);
  const Bf16* source = factors.replacement != nullptr
                           ? static_cast<const Bf16*>(factors.replacement) + table_row * cols
                           : static_cast<const Bf16*>(args.table.values.data) + table_row * args.table.values.stride;
  for (int col = threadIdx.x * kChunk; col < cols; col += kThreads * kChunk) {
    Chunk values = {};
    if (table_row >= 0) LoadChunk(source + col, whole, cols - col, values);
#pragma unroll
    for (int i = 0; i < kChunk; ++i) {
      if (const int j = col + i - factors.b_begin; j >= 0 && j < factors.b_rows) {
        values[i] += DotRank(factors.b, j, factors.rank, shrunk) + (factors.bias != nullptr ? factors.bias[j] : 0.0F);
      }
      values[i] *= args.scale;
    }
    StoreChunk(static_cast<Bf16*>(args.out.data) + row * args.out.stride + col, whole, cols - col, values);
  }
}

}  // namespace

void Embed(Context& context, const EmbedArgs& args) {
  if (args.out.rows == 0) return;
  const LaunchShape shape = {Blocks(args.out.rows), kThreads};
  Scratch scratch(context);
  float* reduced = nullptr;
  if (args.lora && args.lora.reduce != nullptr) {
    reduced = scratch.Take<float>(args.out.rows * args.lora.max_rank);
    Launch(context, "embed_shrink", ShrinkKernel, shape, args, reduced);
    if (context.ok()) args.lora.reduce->Sum(View::Dense(reduced, DType::kF32, args.out.rows, args.lora.max_rank));
  }
  Launch(context, "embed", EmbedKernel, shape, args, HasWholeChunks(args.table.values) && HasWholeChunks(args.out),
         reduced);
}

}  // namespace moiety::cuda::MOIETY_TIER
