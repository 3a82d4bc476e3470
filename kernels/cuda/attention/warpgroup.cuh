// The two products of attention as wgmma, for a warpgroup's 64 queries. Each warp holds its 16 as in tiles.cuh.
#pragma once

#include "kernels/cuda/attention/tiles.cuh"
#include "kernels/cuda/gemm/hopper.cuh"

namespace moiety::cuda::inline MOIETY_TIER {

inline constexpr int kGroupRows = 8;  // wgmma reads a tile in groups of so many rows.

// A matrix in shared memory as wgmma reads it: [groups][kWidth / 64 panels][8 rows][64 columns], swizzled as in
// hopper.cuh.
template <int kWidth>
struct GroupedTile {
  static constexpr int kRowChunks = kWidth / kChunk;
  static constexpr int kPanelBytes = kGroupRows * kTileRowBytes;
  static constexpr int kGroupBytes = kGroupRows * kWidth * sizeof(Bf16);
  using Descriptor = TileDescriptor<kGroupBytes, kPanelBytes>;
  uint32_t address;

  // The tile that starts at row `first`, which must be a multiple of 8.
  __device__ GroupedTile From(unsigned first) const { return {address + first / kGroupRows * kGroupBytes}; }
  __device__ uint32_t At(unsigned row, unsigned chunk) const {
    return address + row / kGroupRows * kGroupBytes + chunk / 8 * kPanelBytes + Swizzled(row % kGroupRows, chunk % 8);
  }
  // What Descriptor::At takes for columns, or for rows, 16 * step to 16 * step + 15.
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

// These start scores = queries keys^T, with the queries in registers or in shared memory.
template <int kWidth, int kCount>
__device__ __forceinline__ void StartScores(const uint32_t (&queries)[kWidth / 16][4], GroupedTile<kWidth> keys,
                                            float (&scores)[kCount]) {
  const typename GroupedTile<kWidth>::Descriptor right(keys.address);
  BeginOverwritingWgmma(scores);
  Wgmma</*kAdds=*/false>(scores, queries[0], right.At(0));
#pragma unroll
  for (int step = 1; step < kWidth / 16; ++step) Wgmma(scores, queries[step], right.At(keys.Columns(step)));
  CommitWgmma();
}

template <int kWidth, int kCount>
__device__ __forceinline__ void StartScores(GroupedTile<kWidth> queries, GroupedTile<kWidth> keys,
                                            float (&scores)[kCount]) {
  const typename GroupedTile<kWidth>::Descriptor left(queries.address);
  const typename GroupedTile<kWidth>::Descriptor right(keys.address);
#pragma unroll
  for (float& score : scores) score = 0;
  BeginWgmma(scores);
#pragma unroll
  for (int step = 0; step < kWidth / 16; ++step)
    Wgmma(scores, left.At(keys.Columns(step)), right.At(keys.Columns(step)));
  CommitWgmma();
}

// Starts sums += weights values, 128 columns to an instruction.
template <int kWidth, int kSteps>
__device__ __forceinline__ void StartValues(const uint32_t (&weights)[kSteps][4], GroupedTile<kWidth> values,
                                            float (&sums)[kWidth / 2]) {
  constexpr int kParts = CeilDiv(kWidth, 128);
  const typename GroupedTile<kWidth>::Descriptor right(values.address);
  auto& parts = reinterpret_cast<float(&)[kParts][kWidth / 2 / kParts]>(sums);
  BeginWgmma(sums);
#pragma unroll
  for (int i = 0; i < kSteps * kParts; ++i) {
    Wgmma</*kAdds=*/true, /*kTransposes=*/true>(parts[i % kParts], weights[i / kParts],
                                                right.At(values.Rows(i / kParts) + values.Columns(i % kParts * 8)));
  }
  CommitWgmma();
}

}  // namespace moiety::cuda::inline MOIETY_TIER
