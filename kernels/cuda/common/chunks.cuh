// Loads and stores of "chunks": eight consecutive values of a row, F32 or BF16 in memory and F32 in registers.
//
// Element-wise kernels give each thread one chunk. If a view's chunks are all complete and aligned ("whole"), they move
// as 16-byte vectors. Otherwise they move value by value, so any width and alignment works.
#pragma once

#include <algorithm>

#include "core/view.h"
#include "kernels/cuda/common/launch.cuh"

namespace moiety::cuda::MOIETY_TIER {

inline constexpr int kChunk = 8;
using Chunk = float[kChunk];

// Whether every chunk of the view is complete and aligned to 16 bytes. True for an absent view.
inline bool HasWholeChunks(const View& view) {
  return !view ||
         (reinterpret_cast<uintptr_t>(view.data) % 16 == 0 && view.cols % kChunk == 0 && view.stride % kChunk == 0);
}

// Unless `whole`, only the first `count` values are read, and the rest are set to 0.
__device__ __forceinline__ void LoadChunk(const Bf16* from, bool whole, int count, Chunk& values) {
  if (whole) return Unpack8(*reinterpret_cast<const uint4*>(from), values);
#pragma unroll
  for (int i = 0; i < kChunk; ++i) values[i] = i < count ? ToFloat(from[i]) : 0.0F;
}

__device__ __forceinline__ void LoadChunk(const float* from, bool whole, int count, Chunk& values) {
  if (whole) {
#pragma unroll
    for (int i = 0; i < kChunk; i += 4) {
      const float4 four = *reinterpret_cast<const float4*>(from + i);
      values[i] = four.x, values[i + 1] = four.y, values[i + 2] = four.z, values[i + 3] = four.w;
    }
    return;
  }
#pragma unroll
  for (int i = 0; i < kChunk; ++i) values[i] = i < count ? from[i] : 0.0F;
}

__device__ __forceinline__ void StoreChunk(Bf16* to, bool whole, int count, const Chunk& values) {
  if (whole) {
    *reinterpret_cast<uint4*>(to) = Pack8(values);
    return;
  }
#pragma unroll
  for (int i = 0; i < kChunk; ++i) {
    if (i < count) to[i] = ToBf16(values[i]);
  }
}

__device__ __forceinline__ void StoreChunk(float* to, bool whole, int count, const Chunk& values) {
  if (whole) {
#pragma unroll
    for (int i = 0; i < kChunk; i += 4) {
      *reinterpret_cast<float4*>(to + i) = {values[i], values[i + 1], values[i + 2], values[i + 3]};
    }
    return;
  }
#pragma unroll
  for (int i = 0; i < kChunk; ++i) {
    if (i < count) to[i] = values[i];
  }
}

// A view of F32 or BF16 values that a kernel takes as a parameter, and reads or writes in chunks.
class Chunked {
 public:
  explicit Chunked(const View& view) : view_(view), whole_(HasWholeChunks(view)) {}

  __device__ int64_t rows() const { return view_.rows; }
  __device__ int64_t cols() const { return view_.cols; }

  __device__ __forceinline__ void Load(int64_t row, int64_t col, Chunk& values) const {
    if (view_.dtype == DType::kF32) return LoadChunk(At<float>(row, col), whole_, CountFrom(col), values);
    LoadChunk(At<Bf16>(row, col), whole_, CountFrom(col), values);
  }
  __device__ __forceinline__ void Store(int64_t row, int64_t col, const Chunk& values) const {
    if (view_.dtype == DType::kF32) return StoreChunk(At<float>(row, col), whole_, CountFrom(col), values);
    StoreChunk(At<Bf16>(row, col), whole_, CountFrom(col), values);
  }

 private:
  template <typename T>
  __device__ T* At(int64_t row, int64_t col) const {
    return static_cast<T*>(view_.data) + row * view_.stride + col;
  }
  __device__ int CountFrom(int64_t col) const { return view_.cols - col < kChunk ? view_.cols - col : kChunk; }

  View view_;
  bool whole_;
};

// The launch shape that has a thread for each chunk of a matrix. Short rows share a block.
inline LaunchShape ThreadPerChunk(int64_t rows, int64_t cols) {
  constexpr int kThreads = 256;
  return {Blocks(rows * CeilDiv(cols, kChunk), kThreads), kThreads};
}

struct ChunkPlace {
  int64_t row;
  int64_t col;
};

// Where this thread's chunk starts, in a kernel launched with ThreadPerChunk. The row may be past the end.
__device__ __forceinline__ ChunkPlace PlaceOfThread(int64_t cols) {
  const int64_t index = static_cast<int64_t>(blockIdx.x) * blockDim.x + threadIdx.x;
  const int64_t across = CeilDiv(cols, kChunk);
  return {index / across, index % across * kChunk};
}

}  // namespace moiety::cuda::MOIETY_TIER
