// Converts between floats and FP8 (E4M3) codes, two at a time. The first of a pair is its low byte. Ampere has no
// instructions for that, so the portable tier gets the same values with ordinary arithmetic.
#pragma once

#include <cstdint>

#include "core/codes.h"
#include "kernels/cuda/common/tier.h"

namespace moiety::cuda::MOIETY_TIER {

inline constexpr uint32_t kNanE4m3 = 0x7f;
// A code's bits, moved to the sign and the lowest exponent bits of an F32 or BF16 number, are too small by this.
inline constexpr float kE4m3Factor = 0x1p120F;

__device__ __forceinline__ float2 E4m3ToFloats(uint16_t codes) {
  float2 values;
  if constexpr (kHopper) {
    asm("{\n.reg .b32 pair;\n.reg .b16 low, high;\ncvt.rn.f16x2.e4m3x2 pair, %2;\nmov.b32 {low, high}, pair;\n"
        "cvt.f32.f16 %0, low;\ncvt.f32.f16 %1, high;\n}"
        : "=f"(values.x), "=f"(values.y)
        : "h"(codes));
  } else {
    const auto widen = [](int8_t code) {
      const float tiny = __uint_as_float(static_cast<uint32_t>(code) << 20 & 0x87f00000U);
      return (code & kNanE4m3) == kNanE4m3 ? NAN : tiny * kE4m3Factor;
    };
    values = {widen(static_cast<int8_t>(codes)), widen(static_cast<int8_t>(codes >> 8))};
  }
  return values;
}

// Rounds to nearest, and saturates.
__device__ __forceinline__ uint16_t PackE4m3(float first, float second) {
  uint16_t codes;
  if constexpr (kHopper) {
    asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(codes) : "f"(second), "f"(first));
  } else {
    const auto code = [](float value) { return isnan(value) ? kNanE4m3 : NearestE4m3(value); };
    codes = code(first) | code(second) << 8;
  }
  return codes;
}

}  // namespace moiety::cuda::MOIETY_TIER
