// GenericProduct: the slow fallback for operands whose size or alignment the tensor-core kernels cannot read. It takes
// every weight format, adapters, biases and gating.
//
// A block takes one tile of rows and some output columns. A warp computes one output at a time, as a dot product.
#include <algorithm>

#include "core/codes.h"
#include "kernels/cuda/common/fp8.cuh"
#include "kernels/cuda/common/gemm/product.cuh"
#include "kernels/cuda/twelve_bits/block.cuh"

namespace moiety::cuda::MOIETY_TIER {
namespace {

constexpr int kWarps = 8;

// One dequantised element of a packed weight. `row` is counted over all experts.
__device__ float PackedWeight(const Product& p, int64_t row, int input) {
  const uint8_t* codes = static_cast<const uint8_t*>(p.weight) + row * WeightRowBytes(p);
  if (p.format == WeightFormat::kFp8) {
    return E4m3ToFloats(codes[input]).x * reinterpret_cast<const float*>(ScalesOf(p, row))[input / kFp8Group];
  }
  const int code = codes[input / 2] >> input % 2 * 4 & 15;
  if (p.format == WeightFormat::kInt4) {
    const Bf16 scale = reinterpret_cast<const Bf16*>(ScalesOf(p, row))[input / kInt4Group];
    return ToFloat(ToBf16((code - kInt4Zero) * ToFloat(scale)));
  }
  // An MXFP4 code is decoded by moving its bits into an E4M3 code, which gives 2^-6 times its value.
  const int exponent = static_cast<uint8_t>(ScalesOf(p, row)[input / kMxfp4Group]);
  return ldexpf(E4m3ToFloats((code & 8) << 4 | (code & 7) << 2).x, exponent - 127 + 6);
}

// The dot product of a quantised weight's row with x, which is first rounded to FP8 if p.fp8_tokens. The whole warp
// must call, and every lane gets the result.
__device__ float PackedDot(const Product& p, int64_t row, const Bf16* x) {
  float sum = 0;
  for (int begin = 0; begin < p.in; begin += kFp8Group) {
    const int first = begin + threadIdx.x % kWarpSize;
    const int end = min(p.in, begin + kFp8Group);
    float range = kLeastActivationRange;
    for (int i = first; i < end; i += kWarpSize) range = fmaxf(range, fabsf(ToFloat(x[i])));
    const float scale = WarpMax(range) / kLargestE4m3;
    for (int i = first; i < end; i += kWarpSize) {
      const float value = ToFloat(x[i]);
      sum += PackedWeight(p, row, i) * (p.fp8_tokens ? scale * E4m3ToFloats(PackE4m3(value / scale, 0)).x : value);
    }
  }
  return WarpSum(sum);
}

__device__ float TwelveBitDot(const Product& p, int64_t row, const Bf16* x) {
  float sum = 0;
  for (int i = threadIdx.x % kWarpSize; i < p.in; i += kWarpSize) {
    sum += ToFloat(TwelveBitValue(static_cast<const char*>(p.weight), p.in, row, i)) * ToFloat(x[i]);
  }
  return WarpSum(sum);
}

// Row `output` of the expert's adapted weight, times x, plus its bias.
__device__ float AdaptedDot(const Product& p, int expert, const RowOrigin& origin, int output) {
  const int64_t first_row = int64_t{expert} * WeightRowsOf(p);
  const Bf16* weight =
      EncodingOf(p) == Encoding::kBf16 ? static_cast<const Bf16*>(p.weight) + first_row * p.in : nullptr;
  const Adapters& adapters = p.adapters;
  const int slot = adapters.table != nullptr ? adapters.token_slots[origin.token] : -1;
  float term = p.bias != nullptr ? ToFloat(p.bias[expert * p.bias_stride + output]) : 0.0F;
  for (int part = 0; slot >= 0 && part < adapters.parts; ++part) {
    const LoraFactors& f = FactorsOf(p, slot, expert, part);
    if (adapters.replaces && f.replacement != nullptr) weight = static_cast<const Bf16*>(f.replacement);
    const int64_t j = output - PartBegin(adapters, part) - f.b_begin;
    if (f.rank == 0 || j < 0 || j >= f.b_rows) continue;
    const Bf16* shrunk = adapters.shrunk + ShrunkOffset(adapters, origin.route, part);
    term += WarpDot(static_cast<const Bf16*>(f.b) + j * f.rank, shrunk, f.rank);
    if (f.bias != nullptr) term += f.bias[j];
  }
  const Bf16* x = p.x + origin.x_row * p.x_stride;
  if (p.format != WeightFormat::kPlain) return PackedDot(p, first_row + output, x) + term;
  if (weight == nullptr) return TwelveBitDot(p, first_row + output, x) + term;
  return WarpDot(weight + static_cast<int64_t>(output) * p.in, x, p.in) + term;
}

__global__ void __launch_bounds__(kWarps* kWarpSize) GenericKernel(const __grid_constant__ Product p) {
  SettleRows(p.rows);
  WaitForInputs();
  if (blockIdx.x >= TileCount(p.rows)) return;
  const RowTile tile = TileAt(p.rows, blockIdx.x);
  for (int output = blockIdx.y * kWarps + threadIdx.x / kWarpSize; output < p.out; output += gridDim.y * kWarps) {
    for (int row = tile.first; row < tile.first + tile.count; ++row) {
      const RowOrigin origin = OriginOf(p, row);
      float value = AdaptedDot(p, tile.expert, origin, output);
      if (p.gated) value = Activate(p.activation, value, AdaptedDot(p, tile.expert, origin, p.out + output));
      if (p.self_gated) value = Activate(p.activation, value, value);
      if (threadIdx.x % kWarpSize == 0) StoreOutput(p, row, output, value);
    }
  }
}

}  // namespace

void GenericProduct(Context& context, const Product& product) {
  const dim3 grid = {Blocks(product.rows.max_tiles), std::clamp(Blocks(product.out, kWarps), 1U, 1024U)};
  Launch(context, "generic product", GenericKernel, {grid, kWarps * kWarpSize}, product);
}

}  // namespace moiety::cuda::MOIETY_TIER
