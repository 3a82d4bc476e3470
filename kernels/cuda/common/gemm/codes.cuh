// Turning the codes of packed weights into pairs of BF16 numbers, in registers.
//
// A code's bits are moved, unchanged, to the sign and the lowest exponent bits of a BF16 number. That number is the
// code's value times a tiny power of two, subnormal codes included. One multiplication then undoes the power, and may
// apply the scale as well. The factor for a large scale would overflow, so a product that includes scales is too small
// by kLargestScale, and its sums are corrected once they are complete.
#pragma once

#include "core/weight.h"
#include "kernels/cuda/common/fp8.cuh"
#include "kernels/cuda/common/primitives.cuh"

namespace moiety::cuda::MOIETY_TIER {

__device__ __forceinline__ uint32_t MultiplyPairs(uint32_t a, uint32_t b) {
  uint32_t product;
  if constexpr (kHopper) {
    asm("mul.rn.bf16x2 %0, %1, %2;" : "=r"(product) : "r"(a), "r"(b));
  } else {  // Adding -0 changes no product.
    asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(product) : "r"(a), "r"(b), "r"(0x80008000U));
  }
  return product;
}

// A pair that holds number `which` of `pair` twice. In this form the compiler folds it into the instruction that uses
// it, at no cost.
__device__ __forceinline__ uint32_t Repeated(uint32_t pair, int which) {
  uint16_t halves[2];
  asm("mov.b32 {%0, %1}, %2;" : "=h"(halves[0]), "=h"(halves[1]) : "r"(pair));
  asm("mov.b32 %0, {%1, %1};" : "=r"(pair) : "h"(halves[which]));
  return pair;
}

// The two E4M3 codes in the low (0) or high (1) `half` of `codes`, each too small by kE4m3Factor.
__device__ __forceinline__ uint32_t TinyE4m3Pair(uint32_t codes, int half) {
  uint32_t extended;  // Each code, sign-extended to 16 bits.
  asm("prmt.b32 %0, %1, 0, %2;" : "=r"(extended) : "r"(codes), "r"(half == 0 ? 0x9180 : 0xb3a2));
  return extended << 4 & 0x87f087f0U;
}

// The factors for a pair of E8M0 scales, each of which is given in 16 bits.
__device__ __forceinline__ uint32_t Mxfp4Factors(uint32_t scales) {
  static_assert(kLargestScale == 0x1p32F);
  constexpr uint32_t kRebias = (126 - 32) * 0x00800080U;
  return scales * 128 + kRebias;
}
// The same for the two scales in the low (0) or high (1) `half` of four.
__device__ __forceinline__ uint32_t Mxfp4Factors(uint32_t scales, int half) {
  return Mxfp4Factors(__byte_perm(scales, 0, half == 0 ? 0x4140 : 0x4342));
}

// Nibbles i and i + 4 of `codes`, times their scale over kLargestScale, exactly. `factor` is one of Mxfp4Factors,
// repeated. Pairing them so costs 15 instructions for the four pairs, where neighbouring nibbles would cost 24.
__device__ __forceinline__ uint32_t Mxfp4Pair(uint32_t codes, int i, uint32_t factor) {
  // Takes the signs of two nibbles from one shifted copy of the codes, and their magnitudes from another. The upper
  // nibble then has its sign in BF16's sign and its magnitude in BF16's lowest exponent bits, and the lower is 4 bits
  // below that.
  uint32_t both;
  asm("lop3.b32 %0, %1, %2, 0x88008800, 0xe4;"
      : "=r"(both)
      : "r"(i < 2 ? codes << 8 : codes), "r"(i < 2 ? codes << 2 : codes >> 6));
  return MultiplyPairs((i % 2 == 0 ? both << 4 : both) & 0x81c081c0U, factor);
}

// The same for INT4, rounded to BF16. `scale` is the BF16 scale, repeated.
__device__ __forceinline__ uint32_t Int4Pair(uint32_t codes, int i, uint32_t scale) {
  // As the mantissa of 128 / kLargestScale, a nibble n makes (128 + n) / kLargestScale. Taking away the number that the
  // nibble 8 makes is exact.
  static_assert(kLargestScale == 0x1p32F);
  constexpr uint32_t kBase = (127 + 7 - 32) * 0x00800080U;
  constexpr uint32_t kMinusZero = kBase | 0x80088008U;
  constexpr uint32_t kOnes = 0x3f803f80U;
  uint32_t pair;
  asm("lop3.b32 %0, %1, 0x000f000f, %2, 0xea;" : "=r"(pair) : "r"(codes >> 4 * i), "r"(kBase));  // a & b | c
  asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(pair) : "r"(kOnes), "r"(kMinusZero));
  return MultiplyPairs(pair, scale);
}

// Either of the two 4-bit formats. `scales` are those of a row's groups of inputs, as they lie in memory, and the codes
// are of number `group` among those.
template <bool kInt4>
__device__ __forceinline__ uint32_t NibblePair(uint32_t codes, int i, const uint32_t* scales, int group) {
  if constexpr (kInt4) return Int4Pair(codes, i, Repeated(scales[group / 2], group % 2));
  return Mxfp4Pair(codes, i, Repeated(Mxfp4Factors(scales[group / 4], group / 2 % 2), group % 2));
}

}  // namespace moiety::cuda::MOIETY_TIER
