// One warp's online softmax for the query heads of a decode row that share a KV head, a page at a time.
#pragma once

#include "kernels/cuda/common/attention/tiles.cuh"

namespace moiety::cuda::MOIETY_TIER {

inline constexpr int kFewHeads = 8;

template <int kWidth, int kHeads>
class DecodeHeads;

// For up to 8 heads. It computes the transposes of the scores and outputs in tiles.cuh, so that the heads are Mma's 8
// columns and not half of its 16 rows. That halves the products and the registers, so twice as many warps run at once.
//
// With g = lane / 4 and t = lane % 4, a lane holds parts of heads 2t and 2t + 1: their scores for tokens g and g + 8 of
// a page, and of their outputs the channels g and g + 8 in every 16.
template <int kWidth>
class DecodeHeads<kWidth, kFewHeads> {
 public:
  __device__ explicit DecodeHeads(Tile<kWidth> queries) : queries_(queries.At(Lane() % 8, Lane() / 8)) {}

  // One step, over the tokens from `first` to `last` of a page. Those bounds may lie outside it.
  __device__ __forceinline__ void Attend(Tile<kWidth> page, int first, int last, float scale) {
    float sums[2][4] = {};
#pragma unroll
    for (int step = 0; step < kSteps; step += 2) {
      uint32_t queries[4];
      LoadMatrices(queries, Moved(queries_, step));
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        uint32_t keys[4];
        LoadMatrices(keys, Moved(page.At(Lane() % 16, Lane() / 16), step + i));
        Mma(sums[i], keys, queries[2 * i], queries[2 * i + 1]);
      }
    }
    float scores[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int token = Lane() / 4 + i / 2 * 8;
      scores[i] = token >= first && token <= last ? (sums[0][i] + sums[1][i]) * scale : -INFINITY;
    }
    float decay[2];
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      float raised = fmaxf(max_[i], fmaxf(scores[i], scores[i + 2]));
#pragma unroll
      for (int step = 4; step < kWarpSize; step *= 2) raised = fmaxf(raised, __shfl_xor_sync(kAllLanes, raised, step));
      decay[i] = Exp2(max_[i] - raised);
      max_[i] = raised;
      scores[i] = Exp2(scores[i] - raised);
      scores[i + 2] = Exp2(scores[i + 2] - raised);
      sum_[i] = fmaf(sum_[i], decay[i], scores[i] + scores[i + 2]);
    }
    const uint32_t weights[2] = {Transposed(PackBf16(scores[0], scores[1])),
                                 Transposed(PackBf16(scores[2], scores[3]))};
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      uint32_t values[4];
      LoadMatricesTransposed(values, Moved(page.At(kPageSize + Lane() % 8 + Lane() / 16 * 8, Lane() / 8 % 2), step));
#pragma unroll
      for (int i = 0; i < 4; ++i) outputs_[step][i] *= decay[i % 2];
      Mma(outputs_[step], values, weights[0], weights[1]);
    }
  }

  // Writes the heads' partial results, `stride` apart: the outputs, the maximum and the sum.
  __device__ __forceinline__ void Store(float* results, int stride, int /*heads*/) {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      float* head = results + (Lane() % 4 * 2 + i) * stride;
#pragma unroll
      for (int j = 0; j < 2 * kSteps; ++j) head[8 * j + Lane() / 4] = outputs_[j / 2][j % 2 * 2 + i];
#pragma unroll
      for (int step = 4; step < kWarpSize; step *= 2) sum_[i] += __shfl_xor_sync(kAllLanes, sum_[i], step);
      if (Lane() < 4) *reinterpret_cast<float2*>(head + kWidth) = {max_[i], sum_[i]};
    }
  }

 private:
  static constexpr int kSteps = kWidth / 16;

  // An address near the start of a tile's row, moved on by 16 * step columns.
  __device__ static uint32_t Moved(uint32_t address, int step) { return (address ^ step % 4 * 32) + step / 4 * 128; }

  uint32_t queries_;  // This lane's address for LoadMatrices.
  float max_[2] = {kNoScore, kNoScore};
  float sum_[2] = {};  // Over this lane's tokens.
  float outputs_[kSteps][4] = {};
};

// For up to 16 heads, with the bits that deterministic prefill gives.
template <int kWidth>
class DecodeHeads<kWidth, kWarpRows> {
 public:
  __device__ explicit DecodeHeads(Tile<kWidth> queries) {
#pragma unroll
    for (int step = 0; step < kWidth / 16; ++step) queries.LoadLeft(step, queries_[step]);
  }

  __device__ __forceinline__ void Attend(Tile<kWidth> page, int first, int last, float scale) {
    AttendPage(queries_, page, 0, {{first, first}, {last, last}}, scale, output_);
  }

  __device__ __forceinline__ void Store(float* results, int stride, int heads) {
    output_.SumLanes();
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int head = threadIdx.x % kWarpSize / 4 + 8 * half;
      if (head >= heads) continue;
      output_.Store(half, results + head * stride);
      if (threadIdx.x % 4 == 0)
        *reinterpret_cast<float2*>(results + head * stride + kWidth) = {output_.max[half], output_.sum[half]};
    }
  }

 private:
  uint32_t queries_[kWidth / 16][4];
  RunningOutput<kWidth> output_;
};

}  // namespace moiety::cuda::MOIETY_TIER
