// The gated activation of an MLP, for one element. Activation, in kernels/dense_args.h, has the formula.
#pragma once

#include "kernels/dense_args.h"

namespace moiety::cuda::MOIETY_TIER {

// min(value, limit), but NaN is passed through, where fminf would hide it.
__device__ __forceinline__ float AtMost(float value, float limit) {
  asm("min.NaN.f32 %0, %0, %1;" : "+f"(value) : "f"(limit));
  return value;
}

__device__ __forceinline__ float Sigmoid(float x) { return __fdividef(1.0F, 1.0F + __expf(-x)); }

__device__ __forceinline__ float Activate(const Activation& activation, float gate, float up) {
  const float g = AtMost(gate, activation.limit);
  const float u = -AtMost(-AtMost(up, activation.limit), activation.limit);
  // These forms spend no instructions on subnormal numbers, which 1 + exp(x) cannot be.
  float sigmoid = -1.44269504F * activation.sharpness * g;
  asm("ex2.approx.ftz.f32 %0, %0;\nadd.f32 %0, %0, 1.0;\nrcp.approx.ftz.f32 %0, %0;" : "+f"(sigmoid));
  return g * sigmoid * (u + activation.up_offset);
}

}  // namespace moiety::cuda::MOIETY_TIER
