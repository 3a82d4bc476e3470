// A small tensor-core product: 16 weight rows times 8 tokens, read straight from global memory into registers. The
// input dimension is split among the block's warps, in "spans" of kSpan inputs, and their sums are added at the end.
//
// It serves small weights (routers and adapters' A factors). It needs almost no shared memory, so it can run on a
// multiprocessor at the same time as a kernel that uses most of that.
//
// Lane l reads 16 bytes at a time from weight rows l / 4 and l / 4 + 8, and from token l / 4. That is not the order in
// which mma.sync expects its inputs, but both operands are permuted in the same way, so the dot products are the same.
#pragma once

#include "kernels/cuda/common/gemm/product.cuh"

namespace moiety::cuda::MOIETY_TIER {

inline constexpr int kSkinnyOutputs = 16;
inline constexpr int kSkinnyTokens = 8;
inline constexpr int kSpanLoads = 4;
inline constexpr int kSpan = 32 * kSpanLoads;  // Inputs that a warp takes at a time.

// A lane's two weight rows, each of `in` values. A null row reads as zeros, as does anything past the end of a row.
struct WeightRows {
  const Bf16* low;
  const Bf16* high;
  int in;
};

// The lane's two rows among [first, first + 16) of a dense matrix [rows, in]. Those outside the matrix are null, and
// `first` may be negative.
__device__ __forceinline__ WeightRows RowsOf(const Bf16* matrix, int rows, int in, int first) {
  const auto row = [&](int r) { return r >= 0 && r < rows ? matrix + static_cast<int64_t>(r) * in : nullptr; };
  return {row(first + Lane() / 4), row(first + Lane() / 4 + 8), in};
}

struct WeightSpan {
  uint4 low[kSpanLoads];
  uint4 high[kSpanLoads];
};

__device__ __forceinline__ int SpanInput(int begin, int load) { return begin + 32 * load + 8 * (Lane() % 4); }

__device__ __forceinline__ uint4 LoadWeights(const Bf16* row, int input, const WeightRows& rows) {
  uint4 value = {};
  if (row != nullptr && input < rows.in) {
    asm volatile("ld.global.L1::no_allocate.v4.u32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(value.x), "=r"(value.y), "=r"(value.z), "=r"(value.w)
                 : "l"(row + input));
  }
  return value;
}

__device__ __forceinline__ WeightSpan LoadSpan(const WeightRows& rows, int begin) {
  WeightSpan span;
#pragma unroll
  for (int i = 0; i < kSpanLoads; ++i) {
    span.low[i] = LoadWeights(rows.low, SpanInput(begin, i), rows);
    span.high[i] = LoadWeights(rows.high, SpanInput(begin, i), rows);
  }
  return span;
}

// Adds the product over the span that starts at input `begin` to `sums`, which is laid out as Mma's c. `x` is the row
// of token Lane() / 4, or null for zeros.
__device__ __forceinline__ void MultiplySpan(const WeightSpan& span, const Bf16* x, int begin, int in,
                                             float (&sums)[4]) {
  uint4 values[kSpanLoads];
#pragma unroll
  for (int i = 0; i < kSpanLoads; ++i) {
    const int input = SpanInput(begin, i);
    values[i] = x != nullptr && input < in ? *reinterpret_cast<const uint4*>(x + input) : uint4{};
  }
#pragma unroll
  for (int i = 0; i < kSpanLoads; ++i) {
    Mma(sums, {span.low[i].x, span.high[i].x, span.low[i].y, span.high[i].y}, values[i].x, values[i].y);
    Mma(sums, {span.low[i].z, span.high[i].z, span.low[i].w, span.high[i].w}, values[i].z, values[i].w);
  }
}

// Which of the 16 rows and 8 tokens a lane's sums[i] is for.
__device__ __forceinline__ int SumOutput(int i) { return Lane() / 4 + 8 * (i / 2); }
__device__ __forceinline__ int SumToken(int i) { return 2 * (Lane() % 4) + i % 2; }

}  // namespace moiety::cuda::MOIETY_TIER
