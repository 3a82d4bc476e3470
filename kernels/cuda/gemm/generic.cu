// The product for operands that the tensor-core kernels cannot read: a warp to an output.
#include <algorithm>

#include "kernels/cuda/gemm/product.cuh"

namespace moiety::cuda {
namespace {

constexpr int kWarps = 8;

// Row `output` of the expert's adapted weight, times x.
__device__ float AdaptedDot(const Product& p, int expert, const RowOrigin& origin, int output) {
  const int64_t weight_rows = p.gated ? 2 * p.out : p.out;
  const Bf16* weight = p.weight + expert * weight_rows * p.in;
  const Adapters& adapters = p.adapters;
  const int slot = adapters.table != nullptr ? adapters.token_slots[origin.token] : -1;
  float term = 0;
  for (int part = 0; slot >= 0 && part < adapters.parts; ++part) {
    const LoraFactors& f = FactorsOf(p, slot, expert, part);
    if (adapters.replaces && f.replacement != nullptr) weight = static_cast<const Bf16*>(f.replacement);
    const int64_t j = output - PartBegin(adapters, part) - f.b_begin;
    if (f.rank == 0 || j < 0 || j >= f.b_rows) continue;
    const Bf16* shrunk = adapters.shrunk + ShrunkOffset(adapters, origin.route, part);
    term += WarpDot(static_cast<const Bf16*>(f.b) + j * f.rank, shrunk, f.rank);
    if (f.bias != nullptr) term += f.bias[j];
  }
  return WarpDot(weight + static_cast<int64_t>(output) * p.in, p.x + origin.x_row * p.x_stride, p.in) + term;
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
      if (p.gated) value = SiluTimes(value, AdaptedDot(p, tile.expert, origin, p.out + output));
      if (p.bias != nullptr) value += ToFloat(p.bias[output]);
      if (threadIdx.x % kWarpSize == 0) StoreOutput(p, row, output, value);
    }
  }
}

}  // namespace

void GenericProduct(Context& context, const Product& product) {
  const dim3 grid = {Blocks(product.rows.max_tiles), std::clamp(Blocks(product.out, kWarps), 1U, 1024U)};
  Launch(context, "generic product", GenericKernel, {grid, kWarps * kWarpSize}, product);
}

}  // namespace moiety::cuda
