// Converts between floats and FP8 (E4M3) codes, two at a time. The first of a pair is its low byte.
#pragma once

#include <cstdint>

namespace moiety::cuda {

__device__ __forceinline__ float2 E4m3ToFloats(uint16_t codes) {
  float2 values;
  asm("{\n.reg .b32 pair;\n.reg .b16 low, high;\ncvt.rn.f16x2.e4m3x2 pair, %2;\nmov.b32 {low, high}, pair;\n"
      "cvt.f32.f16 %0, low;\ncvt.f32.f16 %1, high;\n}"
      : "=f"(values.x), "=f"(values.y)
      : "h"(codes));
  return values;
}

// Rounds to nearest, and saturates.
__device__ __forceinline__ uint16_t PackE4m3(float first, float second) {
  uint16_t codes;
  asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(codes) : "f"(second), "f"(first));
  return codes;
}

}  // namespace moiety::cuda
