// Device helpers that all the kernels of a Product share: finding its tiles, rows, adapter records and scales, and
// storing an output. product.h defines the terms.
#pragma once

#include "kernels/cuda/common/activation.cuh"
#include "kernels/cuda/common/gemm/product.h"
#include "kernels/cuda/common/launch.cuh"

namespace moiety::cuda::MOIETY_TIER {

// Returns the `value` of another lane, which may be a pointer. The whole warp must call.
template <typename T>
__device__ __forceinline__ T FromLane(int lane, T value) {
  if constexpr (std::is_pointer_v<T>) {
    return reinterpret_cast<T>(__shfl_sync(kAllLanes, reinterpret_cast<uintptr_t>(value), lane));
  } else {
    return __shfl_sync(kAllLanes, value, lane);
  }
}

// Takes the place of LaunchDependents(). If the sort that writes the lists in `rows` may still be running, it first
// waits for that. Afterwards this kernel, and every later one, may read the lists before its WaitForInputs().
__device__ __forceinline__ void SettleRows(const Rows& rows) {
  if (!rows.settled) WaitForInputs();
  LaunchDependents();
}

__device__ __forceinline__ int TileCount(const Rows& rows) {
  return rows.tiles != nullptr ? __ldcg(rows.tile_count) : rows.max_tiles;
}

__device__ __forceinline__ RowTile TileAt(const Rows& rows, int index) {
  if (rows.tiles == nullptr)
    return {0, index * rows.tile_rows, min(rows.tile_rows, rows.count - index * rows.tile_rows)};
  const int4 tile = __ldcg(reinterpret_cast<const int4*>(rows.tiles + index));
  return {tile.x, tile.y, tile.z};
}

// Where a row of the product comes from: its route, that route's token, and the row of x that holds its input.
struct RowOrigin {
  int route;
  int token;
  int x_row;
};

__device__ __forceinline__ RowOrigin OriginOf(const Product& p, int row) {
  if (p.rows.routes == nullptr) return {row, row, row};
  const int route = __ldcg(p.rows.routes + row);
  const int token = route / p.rows.per_token;
  return {route, token, p.x_sorted ? row : token};
}

__device__ __forceinline__ const LoraFactors& FactorsOf(const Product& p, int slot, int expert, int part) {
  return p.adapters.table[(static_cast<int64_t>(slot) * p.adapters.experts + expert) * p.adapters.parts + part];
}

// adapters.part_begin[part], written with constant indices so that the array need not be copied to local memory.
__device__ __forceinline__ int PartBegin(const Adapters& adapters, int part) {
  static_assert(kMaxLoraParts == 4);
  const auto& begin = adapters.part_begin;
  return part == 0 ? begin[0] : part == 1 ? begin[1] : part == 2 ? begin[2] : begin[3];
}

__device__ __forceinline__ int64_t ShrunkOffset(const Adapters& adapters, int route, int part) {
  return (static_cast<int64_t>(route) * adapters.parts + part) * adapters.max_rank;
}

// The scales of a row of a packed weight, counted over all experts.
__device__ __forceinline__ const char* ScalesOf(const Product& p, int64_t row) {
  const int64_t row_bytes = ScaleCols(p.format, p.in) * ScaleBytes(p.format);
  return static_cast<const char*>(p.scales) + (row >> p.scale_shift) * row_bytes;
}

__device__ __forceinline__ void StoreOutput(const Product& p, int row, int column, float value) {
  const int64_t at = row * p.y_stride + column;
  if (p.y_f32) {
    static_cast<float*>(p.y)[at] = value;
  } else {
    static_cast<Bf16*>(p.y)[at] = ToBf16(value);
  }
}

// The dot product of two BF16 vectors. The whole warp must call, and every lane gets the result.
__device__ __forceinline__ float WarpDot(const Bf16* a, const Bf16* b, int count) {
  float sum = 0;
  for (int i = threadIdx.x % kWarpSize; i < count; i += kWarpSize) sum += ToFloat(a[i]) * ToFloat(b[i]);
  return WarpSum(sum);
}

}  // namespace moiety::cuda::MOIETY_TIER
