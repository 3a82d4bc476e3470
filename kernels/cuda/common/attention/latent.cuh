// What the kernel of latent.cu shares with the loop over cache entries that each tier supplies:
//
//   AttendEntries(problem, share, LatentMemory<kWidth>&, output)
//
// The whole block calls it. It leaves each query's complete maximum and sum in every thread that holds some of its
// outputs.
#pragma once

#include "kernels/cuda/common/attention/tiles.cuh"
#include "kernels/cuda/common/attention/work.cuh"
#include "kernels/cuda/common/swizzle.cuh"

namespace moiety::cuda::MOIETY_TIER {

inline constexpr int kSide = 64;  // A block's queries, and a panel's columns. No step has more entries.
inline constexpr int kLatentThreads = 2 * kWarpgroupSize;
inline constexpr int kGroupOutputs = kFastLatentValueWidth / 2;

// The two queries that this thread has results for.
__device__ __forceinline__ int OwnRow(int half) {
  return threadIdx.x % kWarpgroupSize / kWarpSize * kWarpRows + threadIdx.x % kWarpSize / 4 + 8 * half;
}

// A block's queries, and the entries [begin, end) of those that the last of them reaches.
struct LatentShare {
  QueryTile tile;
  int sequence;
  int last_position;
  int begin;
  int end;

  // Past the end, this is just some valid address.
  __device__ const Bf16* Entry(const LatentProblem& problem, int index) const {
    return index < end ? problem.reach.Entry<Bf16>(tile.span.first_row, sequence, last_position, index)
                       : problem.queries;
  }
  __device__ const Bf16* Query(const LatentProblem& problem, int query, int width) const {
    return problem.queries + tile.Row(query) * problem.query_stride + tile.Head(query) * width;
  }
  __device__ Visible OwnVisible(const Reach& reach) const {
    return {{0, 0}, {reach.Count(tile.Position(OwnRow(0))) - 1, reach.Count(tile.Position(OwnRow(1))) - 1}};
  }
};

}  // namespace moiety::cuda::MOIETY_TIER
