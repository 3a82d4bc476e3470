// Hints for the L2 cache: prefetches, and loads of data that is read only once.
#pragma once

#include "kernels/cuda/common/primitives.cuh"

namespace moiety::cuda::MOIETY_TIER {

// Asks L2 for the line that holds an address, which need not be valid.
__device__ __forceinline__ void PrefetchLine(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

// Asks L2 for `bytes` from `address`, both multiples of 16. It serves to overlap earlier kernels, so the portable tier
// does without.
__device__ __forceinline__ void PrefetchToL2(const void* address, int bytes) {
  if constexpr (kHopper) asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(address), "r"(bytes));
}

// Prefetches `count` BF16 values into the L2 cache. `count` must be a multiple of 8, and `values` aligned to 16 bytes.
// The work is shared by `threads` callers, numbered by `thread`.
__device__ __forceinline__ void Prefetch(const void* values, int64_t count, int thread, int threads) {
  constexpr int kPiece = 4096;
  for (int64_t at = static_cast<int64_t>(thread) * kPiece; at < count; at += threads * kPiece) {
    const auto bytes = static_cast<int>((count - at < kPiece ? count - at : kPiece) * sizeof(Bf16));
    PrefetchToL2(static_cast<const Bf16*>(values) + at, bytes);
  }
}

// The L2 policy for data that is read once.
__device__ __forceinline__ uint64_t EvictFirst() {
  uint64_t policy;
  asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(policy));
  return policy;
}
__device__ __forceinline__ uint64_t EvictNormally() {
  uint64_t policy;
  asm("createpolicy.fractional.L2::evict_normal.b64 %0, 1.0;" : "=l"(policy));
  return policy;
}

// CopyAsync16 for data that is read once, and so should not push code and activations out of L2. Without kHinted it
// is the ordinary copy.
//
// The assembler of CUDA 13.0 can turn the hint into an illegal instruction, `LDGSTS [R+UR0], desc[UR1]`, which names an
// odd register as its descriptor. So look at the machine code of any kernel that starts to use this.
template <bool kHinted>
__device__ __forceinline__ void CopyOnce(uint32_t to, const void* from, bool valid = true) {
  if constexpr (kHinted) {
    asm volatile("cp.async.cg.shared.global.L2::cache_hint.L2::128B [%0], [%1], 16, %2, %3;" ::"r"(to), "l"(from),
                 "r"(valid ? 16 : 0), "l"(EvictFirst())
                 : "memory");
  } else {
    CopyAsync16(to, from, valid);
  }
}

}  // namespace moiety::cuda::MOIETY_TIER
