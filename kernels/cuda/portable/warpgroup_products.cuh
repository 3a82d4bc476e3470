// The products of attention/warpgroup.cuh, as mma.sync. Each warp does its own, and is done when the call returns.
#pragma once

#include "kernels/cuda/common/attention/grouped_tile.cuh"

namespace moiety::cuda::portable {

// The address that a lane gives to ldmatrix for 16 by 16 values of `tile`, if it names `row` and column 8 * half of
// them.
template <int kWidth>
__device__ __forceinline__ uint32_t SquareAt(GroupedTile<kWidth> tile, int row_step, int column_step, unsigned row,
                                             unsigned half) {
  return tile.At(row, column_step % 4 * 2 + half) + tile.Rows(row_step) + tile.Columns(column_step / 4 * 4);
}

// The Mma of columns 16 * step to 16 * step + 15 of `sums`.
template <int kCount>
__device__ __forceinline__ void AddSquare(float (&sums)[kCount], int step, const uint32_t (&left)[4],
                                          const uint32_t (&right)[4]) {
  auto& fours = reinterpret_cast<float(&)[kCount / 4][4]>(sums);
  Mma(fours[2 * step], left, right[0], right[1]);
  Mma(fours[2 * step + 1], left, right[2], right[3]);
}

// scores = (or +=) queries keys^T, where load(step, left) gives 16 columns of the queries.
template <bool kAdds, int kWidth, int kCount, typename Load>
__device__ __forceinline__ void MultiplyByRows(const Load& load, GroupedTile<kWidth> keys, float (&scores)[kCount]) {
  const unsigned lane = threadIdx.x % kWarpSize;
#pragma unroll
  for (float& score : scores) score = kAdds ? score : 0.0F;
#pragma unroll
  for (int step = 0; step < kWidth / 16; ++step) {
    uint32_t left[4];
    load(step, left);
#pragma unroll
    for (int n = 0; n < kCount / 8; ++n) {
      uint32_t right[4];
      LoadMatrices(right, SquareAt(keys, n, step, lane % 8 + lane / 16 * 8, lane / 8 % 2));
      AddSquare(scores, n, left, right);
    }
  }
}

template <bool kAdds, int kWidth, int kCount>
__device__ __forceinline__ void StartMixing(const uint32_t (&left)[kWidth / 16][4], GroupedTile<kWidth> right,
                                            float (&sums)[kCount]) {
  const auto load = [&](int step, uint32_t(&fragment)[4]) {
#pragma unroll
    for (int i = 0; i < 4; ++i) fragment[i] = left[step][i];
  };
  MultiplyByRows<kAdds>(load, right, sums);
}

template <int kWidth, int kCount>
__device__ __forceinline__ void StartScores(const uint32_t (&queries)[kWidth / 16][4], GroupedTile<kWidth> keys,
                                            float (&scores)[kCount]) {
  StartMixing</*kAdds=*/false>(queries, keys, scores);
}

template <int kWidth, int kCount>
__device__ __forceinline__ void StartScores(GroupedTile<kWidth> queries, GroupedTile<kWidth> keys,
                                            float (&scores)[kCount]) {
  const GroupedTile<kWidth> own = queries.From(threadIdx.x % kWarpgroupSize / kWarpSize * kWarpRows);
  const auto load = [&](int step, uint32_t(&fragment)[4]) {
    LoadMatrices(fragment, SquareAt(own, 0, step, threadIdx.x % 16, threadIdx.x / 16 % 2));
  };
  MultiplyByRows</*kAdds=*/false>(load, keys, scores);
}

template <int kWidth, int kSteps>
__device__ __forceinline__ void StartValues(const uint32_t (&weights)[kSteps][4], GroupedTile<kWidth> values,
                                            float (&sums)[kWidth / 2]) {
#pragma unroll
  for (int step = 0; step < kSteps; ++step) {
#pragma unroll
    for (int n = 0; n < kWidth / 16; ++n) {
      uint32_t right[4];
      LoadMatricesTransposed(right, SquareAt(values, step, n, threadIdx.x % 16, threadIdx.x / 16 % 2));
      AddSquare(sums, n, weights[step], right);
    }
  }
}

template <int kLater>
__device__ __forceinline__ void WaitForProducts() {}

}  // namespace moiety::cuda::portable
