// Arguments of the operations on whole rows.
#pragma once

#include <cstdint>
#include <limits>

#include "core/weight.h"
#include "kernels/lora_args.h"

namespace moiety {

// out[r] = scale * (table[token - first_token] + the adapter's term). A token outside the table reads as zeros.
struct EmbedArgs {
  const int32_t* tokens = nullptr;  // Device: [rows].
  Weight table;                     // [vocabulary rows here, hidden], plain.
  int32_t first_token = 0;
  float scale = 1;
  LoraArgs lora;  // shrunk = scale * a[token - first_token], or 0 outside the table.
  View out;       // [rows, hidden]
};

// out = weight * rms(x). With a residual: residual += x_scale * x, then out = weight * rms(residual).
struct NormArgs {
  View x;
  View residual;  // F32. Optional.
  float x_scale = 1;
  View weight;  // [1, cols]
  float eps = 0;
  Reducer* reduce = nullptr;  // If set (never with a residual), mean squares are averaged over `ranks` ranks.
  int ranks = 1;
  View out;  // May be x.
};

// g * sigmoid(sharpness * g) * (u + up_offset), where g = min(gate, limit) and u = clamp(up, -limit, limit).
// By default that is silu(gate) * up.
struct Activation {
  float limit = std::numeric_limits<float>::infinity();
  float sharpness = 1;
  float up_offset = 0;
};

// With BackendOptions::fp8_activations, a Linear or Experts call of at least this many rows (of any number, if
// deterministic) rounds what it multiplies FP8 weights by. Each 128 inputs of a row become s * e4m3(x / s), with
// s = max(their largest magnitude, 1e-4) / 448. Adapters read the inputs as they were.
inline constexpr int kLeastRowsToQuantise = 256;
inline constexpr float kLeastActivationRange = 1e-4F;

// out = x W^T + bias + the adapters' terms.
struct LinearArgs {
  View x;
  Weight weight;
  View bias;  // [1, out]. Optional.
  LoraArgs lora;
  View out;  // The activation type, or F32.
};

// out[r, c] = mean + spread * UniformNoise(key, first + r * row_step + c), in F32, BF16 or F8_E4M3; or rounded
// down, in I32, U8 or the bytes of F8_E8M0.
struct Fill {
  uint64_t key = 0;
  int64_t first = 0;
  int64_t row_step = 0;
  float mean = 0;
  float spread = 0;
};

}  // namespace moiety
