// Tiles in shared memory as a warpgroup (four warps) multiplies them. Their layout is that of Hopper's wgmma and TMA,
// which suits ldmatrix too, and so both tiers use it.
#pragma once

#include "kernels/cuda/common/primitives.cuh"

namespace moiety::cuda::MOIETY_TIER {

inline constexpr int kWarpgroupSize = 128;

// A tile in shared memory is aligned to 1,024 bytes, and has rows of 64 BF16 values. The eight 16-byte chunks of a row
// are permuted by the row's number ("swizzled"), as TMA and wgmma expect, to avoid bank conflicts.
inline constexpr int kTileInputs = 64;
inline constexpr int kTileRowBytes = 128;
__device__ __forceinline__ uint32_t Swizzled(int row, int chunk) {
  return row * kTileRowBytes + (chunk ^ (row & 7)) * 16;
}

// Orders this thread's ordinary accesses to shared memory with those of wgmma and tensor copies.
__device__ __forceinline__ void FenceAsyncProxy() {
  if constexpr (kHopper) asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

// Keeps the compiler from moving reads or writes of these registers across this point. wgmma uses them asynchronously,
// which the compiler does not know.
template <int kCount>
__device__ __forceinline__ void Pin(float (&sums)[kCount]) {
#pragma unroll
  for (int i = 0; kHopper && i < kCount; ++i) asm volatile("" : "+f"(sums[i])::"memory");
}
template <int kCount>
__device__ __forceinline__ void Pin(uint32_t (&operand)[kCount]) {
#pragma unroll
  for (int i = 0; kHopper && i < kCount; ++i) asm volatile("" : "+r"(operand[i])::"memory");
}

}  // namespace moiety::cuda::MOIETY_TIER
