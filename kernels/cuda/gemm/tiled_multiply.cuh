// A multiplying warpgroup of the tiled product: 64 weight rows against the stage's tokens, then the outputs.
#pragma once

#include "kernels/cuda/gemm/tiled_ring.cuh"

namespace moiety::cuda {

template <typename Shape>
class Multiplier {
 public:
  __device__ Multiplier(const Product& p, const Tiling& tiling, const Ring<Shape>& ring, int warpgroup)
      : p_(p), tiling_(tiling), ring_(ring), warpgroup_(warpgroup) {}

  __device__ void Run() {
    WaitForInputs();
    while (true) {
      ring_.WaitUntilFull();
      Note work = ring_.note();
      work.count = Uniform(work.count);
      if (work.count == 0) return;
      work.first_output += warpgroup_ * (p_.gated ? 32 : 64);
      DoNarrowest<Shape::kRows>(work);
    }
  }

 private:
  // Tells the compiler that the warp branches as one, which wgmma needs.
  __device__ static int Uniform(int value) { return __shfl_sync(kAllLanes, value, 0); }

  template <int kRows>
  __device__ __forceinline__ void DoNarrowest(const Note& work) {
    if constexpr (kRows > 32) {
      if (work.count <= kRows / 2) return DoNarrowest<kRows / 2>(work);
    }
    float sums[kRows / 2] = {};
    MultiplyBase(sums);
    if (p_.adapters.table != nullptr) MultiplyAdapters(sums);
    Finish(sums, work.first_output);
    if (tiling_.y_aligned) {
      StoreStaged(sums, work);
    } else {
      StoreSingly(sums, work);
    }
  }

  // `step` counts 16 inputs.
  template <int kCount>
  __device__ __forceinline__ void Multiply(float (&sums)[kCount], int step) const {
    const uint64_t weights = Describe(ring_.weights() + warpgroup_ * 64 * kTileRowBytes);
    const uint64_t tokens = Describe(ring_.tokens());
    Wgmma(sums, weights + (step / 4 * Shape::kWeightBytes + step % 4 * 32) / 16,
          tokens + (step / 4 * Shape::kTokenBytes + step % 4 * 32) / 16);
  }

  __device__ void Release() {
    __syncwarp();
    if (lane_ == 0) ring_.empty().Arrive();
    ring_.Advance();
  }

  template <int kCount>
  __device__ __forceinline__ void MultiplyBase(float (&sums)[kCount]) {
#pragma unroll 1
    for (int stage = 0; stage < tiling_.base_stages; ++stage) {
      ring_.WaitUntilFull();
      if (tiling_.token_box == 0) FenceAsyncProxy();
      BeginWgmma(sums);
#pragma unroll
      for (int step = 0; step < Shape::kStageInputs / 16; ++step) Multiply(sums, step);
      FinishWgmma(sums);
      Release();
    }
  }

  template <int kCount>
  __device__ __forceinline__ void MultiplyAdapters(float (&sums)[kCount]) {
    int steps = 0;
    do {
      ring_.WaitUntilFull();
      FenceAsyncProxy();
      steps = Uniform(ring_.note().count);
#pragma unroll 1
      for (int step = 0; step < steps; ++step) {
        BeginWgmma(sums);
        Multiply(sums, step);
        FinishWgmma(sums);
      }
      Release();
    } while (steps != 0);
  }

  // The output of sums[i], within the warpgroup's. A gated product keeps its results where the gates were.
  __device__ int OutputOf(int i) const {
    return p_.gated ? 8 * warp_ + lane_ / 4 : 16 * warp_ + lane_ / 4 + 8 * (i / 2 % 2);
  }

  template <int kCount>
  __device__ __forceinline__ void Finish(float (&sums)[kCount], int first_output) const {
    if (p_.gated) {
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        if (i % 4 < 2) sums[i] = SiluTimes(sums[i], sums[i + 2]);
      }
    } else if (p_.bias != nullptr) {
      const float low = ToFloat(p_.bias[min(first_output + OutputOf(0), p_.out - 1)]);
      const float high = ToFloat(p_.bias[min(first_output + OutputOf(2), p_.out - 1)]);
#pragma unroll
      for (int i = 0; i < kCount; ++i) sums[i] += i % 4 < 2 ? low : high;
    }
  }

  // For F32 or unaligned outputs, which are never gated.
  template <int kCount>
  __device__ __forceinline__ void StoreSingly(const float (&sums)[kCount], const Note& work) const {
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const int row = i / 4 * 8 + 2 * (lane_ % 4) + i % 2;
      const int output = work.first_output + OutputOf(i);
      if (row < work.count && output < p_.out) StoreOutput(p_, work.first_row + row, output, sums[i]);
    }
  }

  // Transposes through shared memory, so that each token's outputs leave together.
  template <int kCount>
  __device__ __forceinline__ void StoreStaged(const float (&sums)[kCount], const Note& work) const {
    constexpr int kPassRows = 2 * kCount < Shape::kStagingRows ? 2 * kCount : Shape::kStagingRows;
    const char* staging = ring_.staging(warpgroup_);
    const int first_chunk = p_.gated ? warp_ : 2 * warp_;
    const uint32_t low = SharedAddress(staging) + Swizzled(lane_ % 16, first_chunk);
    const uint32_t high = SharedAddress(staging) + Swizzled(lane_ % 16, first_chunk + 1);
    const int own_row = 4 * warp_ + lane_ / 8;
    const int chunk = lane_ % 8;
    const bool stores = (!p_.gated || chunk < 4) && work.first_output + 8 * chunk < p_.out;
    Bf16* y = static_cast<Bf16*>(p_.y) + (work.first_row + own_row) * p_.y_stride + work.first_output + 8 * chunk;
#pragma unroll
    for (int pass = 0; pass < 2 * kCount; pass += kPassRows) {
      Sync();
#pragma unroll
      for (int row = 0; row < kPassRows; row += 16) {
        const float* s = sums + (pass + row) / 2;
        StoreTransposed(low + row * kTileRowBytes, PackBf16(s[0], s[1]), PackBf16(s[4], s[5]));
        if (!p_.gated) StoreTransposed(high + row * kTileRowBytes, PackBf16(s[2], s[3]), PackBf16(s[6], s[7]));
      }
      Sync();
#pragma unroll
      for (int row = 0; row < kPassRows; row += 16) {
        const uint4 values = *reinterpret_cast<const uint4*>(staging + Swizzled(own_row, chunk) + row * kTileRowBytes);
        if (stores && pass + row + own_row < work.count)
          *reinterpret_cast<uint4*>(y + (pass + row) * p_.y_stride) = values;
      }
    }
  }

  __device__ void Sync() const { warpgroup_ == 0 ? SyncWarpgroup<2>() : SyncWarpgroup<3>(); }

  const Product& p_;
  const Tiling& tiling_;
  Ring<Shape> ring_;
  const int warpgroup_;
  const int warp_ = threadIdx.x / kWarpSize % 4;
  const int lane_ = threadIdx.x % kWarpSize;
};

}  // namespace moiety::cuda
