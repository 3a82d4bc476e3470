// Small device functions that kernels are built from: BF16 conversions, reductions over a warp, and wrappers of the PTX
// instructions for asynchronous copies and tensor cores (mma.sync).
#pragma once

#include <cstdint>

#include "kernels/cuda/common/tier.h"

namespace moiety::cuda::MOIETY_TIER {

// The bits of a BF16 number. <cuda_bf16.h> is slow to compile, and sums are kept in F32 anyway.
using Bf16 = uint16_t;

inline constexpr int kWarpSize = 32;
inline constexpr unsigned kAllLanes = 0xffffffffU;

__device__ __forceinline__ int Lane() { return threadIdx.x % kWarpSize; }
__device__ __forceinline__ int Warp() { return threadIdx.x / kWarpSize; }
__device__ __forceinline__ int Warps() { return blockDim.x / kWarpSize; }

__device__ __forceinline__ float ToFloat(Bf16 value) { return __uint_as_float(static_cast<uint32_t>(value) << 16); }
__device__ __forceinline__ float ToFloat(float value) { return value; }
__device__ __forceinline__ float LowHalf(uint32_t pair) { return __uint_as_float(pair << 16); }
__device__ __forceinline__ float HighHalf(uint32_t pair) { return __uint_as_float(pair & 0xffff0000U); }

// Rounds to nearest; `low` comes first in memory.
__device__ __forceinline__ uint32_t PackBf16(float low, float high) {
  uint32_t pair;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}
__device__ __forceinline__ Bf16 ToBf16(float value) { return static_cast<Bf16>(PackBf16(value, 0.0F)); }

__device__ __forceinline__ void Unpack8(const uint4& packed, float (&values)[8]) {
  const uint32_t pairs[4] = {packed.x, packed.y, packed.z, packed.w};
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    values[2 * i] = LowHalf(pairs[i]);
    values[2 * i + 1] = HighHalf(pairs[i]);
  }
}
__device__ __forceinline__ uint4 Pack8(const float (&values)[8]) {
  return {PackBf16(values[0], values[1]), PackBf16(values[2], values[3]), PackBf16(values[4], values[5]),
          PackBf16(values[6], values[7])};
}

// The sum, or the maximum, over each aligned group of kLanes lanes. The whole warp must call, and every lane gets its
// group's result.
template <int kLanes = kWarpSize, typename T>
__device__ __forceinline__ T WarpSum(T value) {
#pragma unroll
  for (int step = kLanes / 2; step > 0; step /= 2) value += __shfl_xor_sync(kAllLanes, value, step);
  return value;
}
template <int kLanes = kWarpSize>
__device__ __forceinline__ float WarpMax(float value) {
#pragma unroll
  for (int step = kLanes / 2; step > 0; step /= 2) value = fmaxf(value, __shfl_xor_sync(kAllLanes, value, step));
  return value;
}

__device__ __forceinline__ uint32_t SharedAddress(const void* pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

__device__ __forceinline__ void StoreShared(uint32_t address, uint32_t value) {
  asm volatile("st.shared.b32 [%0], %1;" ::"r"(address), "r"(value) : "memory");
}
__device__ __forceinline__ void StoreShared(uint32_t address, const uint4& value) {
  asm volatile("st.shared.v4.b32 [%0], {%1, %2, %3, %4};" ::"r"(address), "r"(value.x), "r"(value.y), "r"(value.z),
               "r"(value.w)
               : "memory");
}

// Copies 16 bytes from global to shared memory, or writes zeros and reads nothing if not `valid`.
__device__ __forceinline__ void CopyAsync16(uint32_t to, const void* from, bool valid = true) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(to), "l"(from), "r"(valid ? 16 : 0) : "memory");
}
// Fills kBytes (4 or 8) of shared memory with `count` bytes and then zeros.
template <int kBytes>
__device__ __forceinline__ void CopyAsyncFew(uint32_t to, const void* from, int count) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], %2, %3;" ::"r"(to), "l"(from), "n"(kBytes), "r"(count)
               : "memory");
}
__device__ __forceinline__ void CommitCopies() { asm volatile("cp.async.commit_group;" ::: "memory"); }
// Waits until at most kPending of this thread's committed groups are unfinished.
template <int kPending>
__device__ __forceinline__ void WaitForCopies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

// Loads four 8x8 BF16 matrices from shared memory. Lanes 8i to 8i + 7 give the row addresses of matrix i. Of each
// matrix, lane l gets the two values in row l / 4 from column 2 * (l % 4). The second function transposes each matrix
// first.
__device__ __forceinline__ void LoadMatrices(uint32_t (&fragment)[4], uint32_t address) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(fragment[0]), "=r"(fragment[1]), "=r"(fragment[2]), "=r"(fragment[3])
               : "r"(address)
               : "memory");
}
__device__ __forceinline__ void LoadMatricesTransposed(uint32_t (&fragment)[4], uint32_t address) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(fragment[0]), "=r"(fragment[1]), "=r"(fragment[2]), "=r"(fragment[3])
               : "r"(address)
               : "memory");
}

// Transposes an 8x8 matrix of 16-bit values, which the warp holds as LoadMatrices leaves it.
__device__ __forceinline__ uint32_t Transposed(uint32_t pair) {
  asm("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(pair));
  return pair;
}

// Stores the transposes of two 8x8 BF16 matrices, held as Mma's c. Lanes 0 to 15 give the addresses of the new rows.
__device__ __forceinline__ void StoreTransposed(uint32_t address, uint32_t first, uint32_t second) {
  if constexpr (kHopper) {
    asm volatile("stmatrix.sync.aligned.m8n8.x2.trans.shared.b16 [%0], {%1, %2};" ::"r"(address), "r"(first),
                 "r"(second)
                 : "memory");
  } else {
    const unsigned lane = threadIdx.x % kWarpSize;
    StoreShared(__shfl_sync(kAllLanes, address, lane / 4) + lane % 4 * 4, Transposed(first));
    StoreShared(__shfl_sync(kAllLanes, address, 8 + lane / 4) + lane % 4 * 4, Transposed(second));
  }
}

// c [16, 8] += a [16, 16] b [16, 8] on tensor cores, with the operands spread over the warp. A register of a or b holds
// two BF16 values that are adjacent along k. With g = lane / 4 and t = 2 * (lane % 4), a lane holds:
//
//   a = {(g, t), (g + 8, t), (g, t + 8), (g + 8, t + 8)}
//   b0 = (k = t, n = g), b1 = (k = t + 8, n = g)
//   c = {(g, t), (g, t + 1), (g + 8, t), (g + 8, t + 1)}
__device__ __forceinline__ void Mma(float (&c)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
  asm("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, "
      "{%0, %1, %2, %3};"
      : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

}  // namespace moiety::cuda::MOIETY_TIER
