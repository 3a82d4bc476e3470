// How the tiled products of both tiers apply adapters: as more inputs of the product, one adapter slot at a time.
#pragma once

#include "kernels/cuda/common/gemm/product.cuh"

namespace moiety::cuda::MOIETY_TIER {

// An extension of the product's input dimension for the rows of one adapter: y += x matrix^T.
struct Extension {
  // The adapter's B, with its shrunk vectors.
  __device__ static Extension OfFactor(const Product& p, const LoraFactors& f, int part) {
    return {.matrix = static_cast<const Bf16*>(f.b),
            .first = PartBegin(p.adapters, part) + f.b_begin,
            .rows = f.b_rows,
            .inputs = f.rank,
            .x = p.adapters.shrunk + ShrunkOffset(p.adapters, 0, part),
            .x_stride = ShrunkOffset(p.adapters, 1, 0)};
  }
  // Its replacement weight, with the tokens themselves.
  __device__ static Extension OfReplacement(const Product& p, const LoraFactors& f) {
    return {static_cast<const Bf16*>(f.replacement), 0, WeightRowsOf(p), p.in, p.x, p.x_stride, /*replaces=*/true};
  }

  const Bf16* matrix;  // [rows, inputs]. Its row 0 adds to the weight's row `first`.
  int first;
  int rows;
  int inputs;
  const Bf16* x;  // Indexed by RowOrigin::x_row if it `replaces`, and otherwise by route.
  int64_t x_stride;
  bool replaces;
};

// The lowest of `count` adapter slots that is at least `least`, or -1. The whole warp must call.
template <typename Slot>
__device__ __forceinline__ int LowestSlotFrom(const Slot* slots, int count, int least) {
  unsigned lowest = UINT32_MAX;
  for (int row = threadIdx.x % kWarpSize; row < count; row += kWarpSize) {
    if (slots[row] >= least) lowest = min(lowest, static_cast<unsigned>(slots[row]));
  }
  return static_cast<int>(__reduce_min_sync(kAllLanes, lowest));
}

}  // namespace moiety::cuda::MOIETY_TIER
