// The online softmax: merging attention results that were computed over separate sets of positions.
//
// A partial result has the largest score so far (`max`), the sum of 2^(score - max), and the values summed with those
// same weights. Scores are multiplied by log2(e), so that the fast exp2 instruction applies. Every rounding is written
// out with an intrinsic, so that different kernels get the same bits from these steps.
#pragma once

#include "kernels/cuda/common/chunks.cuh"

namespace moiety::cuda::MOIETY_TIER {

inline constexpr float kLog2E = 1.4426950408889634F;
// The maximum of no scores. It is finite so that differences of maxima are never NaN.
inline constexpr float kNoScore = -1e30F;

__device__ __forceinline__ float Exp2(float value) {
  float result;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(value));
  return result;
}

// Merges the sums of two partial results, by rescaling both to their common maximum. If one side has no positions, the
// other's sums come through unchanged.
class Join {
 public:
  // Raises `max` to cover both.
  __device__ __forceinline__ Join(float& max, float other_max) {
    const float both = fmaxf(max, other_max);
    first_ = Exp2(max - both);
    second_ = Exp2(other_max - both);
    max = both;
  }
  __device__ __forceinline__ float operator()(float first, float second) const {
    return fmaf(first, first_, __fmul_rn(second, second_));
  }

 private:
  float first_;
  float second_;
};

// A head's attention sink times log2(e), or -inf if there are no sinks.
__device__ __forceinline__ float SinkOf(const View& sinks, int head) {
  return sinks.data == nullptr ? -INFINITY : __fmul_rn(static_cast<const float*>(sinks.data)[head], kLog2E);
}

// The inverse of the softmax's denominator, once all positions are merged. The sink is added only here, so that it
// counts once however the positions were split.
__device__ __forceinline__ float Normaliser(float max, float sum, float sink) {
  return sum == 0 ? 0.0F : __frcp_rn(__fadd_rn(sum, Exp2(__fsub_rn(sink, max))));
}

// A chunk of one head's output over some of its positions, not yet divided by `sum`.
struct PartialChunk {
  float max = kNoScore;
  float sum = 0;
  Chunk values = {};

  __device__ __forceinline__ void Load(const float2* max_and_sum, const float* from) {
    const float2 both = *max_and_sum;
    max = both.x, sum = both.y;
    LoadChunk(from, true, kChunk, values);
  }
  __device__ __forceinline__ void Add(const PartialChunk& other) {
    const Join join(max, other.max);
    sum = join(sum, other.sum);
#pragma unroll
    for (int i = 0; i < kChunk; ++i) values[i] = join(values[i], other.values[i]);
  }
  __device__ __forceinline__ void Finish(float sink, Bf16* out) {
    const float inverse = Normaliser(max, sum, sink);
#pragma unroll
    for (float& value : values) value = __fmul_rn(value, inverse);
    StoreChunk(out, true, kChunk, values);
  }
};

// Scratch memory for the partial results of blocks that each took one split of a row's positions. With one split it
// takes none.
struct Partials {
  float2* max_and_sum = nullptr;  // [results]
  float* values = nullptr;        // [results, width]
  int splits = 1;
  int width = 0;
  // A result's index is head * head_step + split * split_step, where heads are counted through all rows.
  int head_step = 0;
  int split_step = 0;

  Partials() = default;
  Partials(Scratch& scratch, int64_t heads, int split_count, int head_dim) {
    if (split_count > 1) *this = WithSteps(scratch, heads * split_count, split_count, 1, head_dim);
    splits = split_count;
  }
  static Partials WithSteps(Scratch& scratch, int64_t count, int head_step, int split_step, int head_dim) {
    Partials partials;
    partials.max_and_sum = scratch.Take<float2>(count);
    partials.values = scratch.Take<float>(count * head_dim);
    partials.width = head_dim;
    partials.head_step = head_step;
    partials.split_step = split_step;
    return partials;
  }

  __device__ int64_t SlotOf(int64_t head, int split) const { return head * head_step + split * split_step; }
  __device__ float2* MaxAndSum(int64_t head, int split) const { return max_and_sum + SlotOf(head, split); }
  __device__ float* Values(int64_t head, int split) const { return values + SlotOf(head, split) * width; }

  // The first `count` splits, joined in order.
  template <int kInFlight = 10>
  __device__ __forceinline__ PartialChunk Joined(int64_t head, int col, int count) const {
    const float2* sums = MaxAndSum(head, 0);
    const float* outputs = Values(head, 0) + col;
    PartialChunk total;
#pragma unroll 1
    for (int left = count; left > 0; left -= kInFlight) {
      PartialChunk parts[kInFlight];
#pragma unroll
      for (int i = 0; i < kInFlight; ++i, sums += split_step, outputs += split_step * width) {
        if (i < left) parts[i].Load(sums, outputs);
      }
#pragma unroll
      for (const PartialChunk& part : parts) total.Add(part);
    }
    return total;
  }
};

}  // namespace moiety::cuda::MOIETY_TIER
