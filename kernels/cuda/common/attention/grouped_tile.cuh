// The operands of attention's products for a warpgroup's 64 queries. Each warp holds its 16 as in tiles.cuh.
#pragma once

#include "kernels/cuda/common/attention/tiles.cuh"
#include "kernels/cuda/common/swizzle.cuh"

namespace moiety::cuda::MOIETY_TIER {

inline constexpr int kGroupRows = 8;  // wgmma reads a tile in groups of so many rows.

// A matrix in shared memory as wgmma reads it: [groups][kWidth / 64 panels][8 rows][64 columns], swizzled as in
// swizzle.cuh.
template <int kWidth>
struct GroupedTile {
  static constexpr int kRowChunks = kWidth / kChunk;
  static constexpr int kPanelBytes = kGroupRows * kTileRowBytes;
  static constexpr int kGroupBytes = kGroupRows * kWidth * sizeof(Bf16);
  uint32_t address;

  // The tile that starts at row `first`, which must be a multiple of 8.
  __device__ GroupedTile From(unsigned first) const { return {address + first / kGroupRows * kGroupBytes}; }
  __device__ uint32_t At(unsigned row, unsigned chunk) const {
    return address + row / kGroupRows * kGroupBytes + chunk / 8 * kPanelBytes + Swizzled(row % kGroupRows, chunk % 8);
  }
  // The offset of columns, or of rows, 16 * step to 16 * step + 15.
  static constexpr int Columns(int step) { return step / 4 * kPanelBytes + step % 4 * 32; }
  static constexpr int Rows(int step) { return 2 * step * kGroupBytes; }
};

// Rounds a product's sums to BF16, as the left operand of another.
template <int kCount>
__device__ __forceinline__ void PackLeft(const float (&sums)[kCount], uint32_t (&left)[kCount / 8][4]) {
#pragma unroll
  for (int step = 0; step < kCount / 8; ++step) {
#pragma unroll
    for (int i = 0; i < 4; ++i) left[step][i] = PackBf16(sums[8 * step + 2 * i], sums[8 * step + 2 * i + 1]);
    Pin(left[step]);
  }
}

}  // namespace moiety::cuda::MOIETY_TIER
