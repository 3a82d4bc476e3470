// The loop of latent attention (attention/latent.cuh), with mma.sync. A step has 32 entries.
//
// Shared memory has no room for the queries. So each warpgroup keeps half of their channels in registers, and scores
// all entries over those. The two then add up their scores through shared memory, and both compute the same softmax.
#pragma once

#include "kernels/cuda/common/attention/grouped_tile.cuh"
#include "kernels/cuda/common/attention/latent.cuh"

namespace moiety::cuda::portable {

inline constexpr int kStepEntries = 32;

template <int kWidth>
struct LatentMemory {
  Bf16 stages[2][kStepEntries][kWidth];  // Tiles.
  float4 scores[kStepEntries / 8][kLatentThreads];
};

// A warp's 16 queries, over the channels of its warpgroup: the first or second 16 of every 32.
template <int kWidth>
class HalfQueries {
 public:
  __device__ __forceinline__ HalfQueries(const LatentProblem& problem, const LatentShare& share) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const auto* pairs = reinterpret_cast<const uint32_t*>(share.Query(problem, OwnRow(half), kWidth) + 16 * group());
#pragma unroll
      for (int i = 0; i < 2 * kSteps; ++i)
        left_[i / 2][i % 2 * 2 + half] = pairs[i / 2 * 16 + i % 2 * 4 + threadIdx.x % 4];
    }
  }

  __device__ __forceinline__ void Score(Tile<kWidth> keys, float (&scores)[kStepEntries / 8][4]) const {
    const unsigned lane = threadIdx.x % kWarpSize;
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      const uint32_t at = keys.At(lane % 8 + lane / 16 * 8, step % 2 * 4 + 2 * group() + lane / 8 % 2);
#pragma unroll
      for (int n = 0; n < kStepEntries / 16; ++n) {
        uint32_t right[4];
        LoadMatrices(right, at + step / 2 * kTileRowBytes + 16 * n * keys.kRowBytes);
        Mma(scores[2 * n], left_[step], right[0], right[1]);
        Mma(scores[2 * n + 1], left_[step], right[2], right[3]);
      }
    }
  }

 private:
  static constexpr int kSteps = kWidth / 32;

  __device__ static unsigned group() { return threadIdx.x / kWarpgroupSize; }

  uint32_t left_[kSteps][4];
};

template <int kWidth>
__device__ __forceinline__ void AttendEntries(const LatentProblem& problem, const LatentShare& share,
                                              LatentMemory<kWidth>& memory, RunningOutput<kGroupOutputs>& output) {
  if (share.begin >= share.end) return;
  const auto stage_of = [&](unsigned first) {
    return Tile<kWidth>{SharedAddress(memory.stages[first / kStepEntries % 2])};
  };
  // Eight threads copy an entry.
  const int copied = threadIdx.x / 8;
  const auto fetch = [&](int first, const Bf16* entry) {
    const uint32_t to = stage_of(first).At(copied, threadIdx.x % 8);
#pragma unroll
    for (int panel = 0; panel < kWidth / kSide; ++panel) {
      CopyAsync16(to + panel * kTileRowBytes, entry + panel * kSide + threadIdx.x % 8 * kChunk,
                  first + copied < share.end);
    }
    CommitCopies();
  };
  fetch(share.begin, share.Entry(problem, share.begin + copied));
  const HalfQueries<kWidth> queries(problem, share);
  const Visible visible = share.OwnVisible(problem.reach);
  const bool has_queries = threadIdx.x % kWarpgroupSize / kWarpSize * kWarpRows < share.tile.count;

#pragma unroll 1
  for (int first = share.begin; first < share.end; first += kStepEntries) {
    const Bf16* next = share.Entry(problem, first + kStepEntries + copied);
    WaitForCopies<0>();
    __syncthreads();
    if (first + kStepEntries < share.end) fetch(first + kStepEntries, next);
    float scores[kStepEntries / 8][4] = {};
    if (has_queries) queries.Score(stage_of(first), scores);
#pragma unroll
    for (int n = 0; n < kStepEntries / 8; ++n) {
      memory.scores[n][threadIdx.x] = {scores[n][0], scores[n][1], scores[n][2], scores[n][3]};
    }
    __syncthreads();
    if (!has_queries) continue;
#pragma unroll
    for (int n = 0; n < kStepEntries / 8; ++n) {
      const float4 other = memory.scores[n][threadIdx.x ^ kWarpgroupSize];
      scores[n][0] += other.x, scores[n][1] += other.y, scores[n][2] += other.z, scores[n][3] += other.w;
    }
    Mask(scores, first, visible);
    output.Weigh(scores, {RowMax(scores, 0), RowMax(scores, 1)}, problem.scale * kLog2E);
    uint32_t weights[kStepEntries / 16][4];
    PackLeft(Flat(scores), weights);
    const Tile<kWidth> values = {stage_of(first).address + threadIdx.x / kWarpgroupSize * kGroupOutputs * 2};
#pragma unroll
    for (int n = 0; n < kStepEntries / 16; ++n) output.Accumulate(weights[n], values.From(16 * n));
  }
  output.SumLanes();
}

}  // namespace moiety::cuda::portable
