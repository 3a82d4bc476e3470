// The routes of a few tokens, grouped by expert, so that the matrix-vector kernel reads each expert's weights once.
// With so few, one warp of every block does that in place of a sort.
#pragma once

#include "kernels/cuda/common/gemm/matvec.h"
#include "kernels/cuda/common/gemm/span_buffer.cuh"

namespace moiety::cuda::MOIETY_TIER {

// The routes as ExpertsArgs has them.
struct GivenRoutes {
  const int32_t* slots;
  const float* weights;
  int count;
  Divisor per_token;
  int first_slot;
  int experts;
};

// In shared memory. Experts are counted from this rank's first expert slot. If one of several tokens names an expert
// twice, its first route there takes the weights of both.
struct FewRoutes {
  int chosen_count;
  int chosen[kMatvecRoutes];  // The experts that have a route.
  // By place in `chosen` and by token: that token's route to the expert, or -1.
  alignas(16) int8_t route_of[kMatvecRoutes][kSkinnyTokens];
  int experts[kMatvecRoutes];  // By route. -1 if it leads to another rank, or repeats one of its token's.
  float weights[kMatvecRoutes];

  // One warp calls. Lane l takes routes l and l + 32.
  __device__ __forceinline__ void Fill(const GivenRoutes& given) {
    static_assert(kMatvecRoutes == 2 * kWarpSize && sizeof(route_of) == kWarpSize * sizeof(uint4));
    int own[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int route = Lane() + half * kWarpSize;
      const int slot = route < given.count ? __ldcg(given.slots + route) - given.first_slot : -1;
      weights[route] = route < given.count ? __ldcg(given.weights + route) : 0.0F;
      own[half] = slot >= 0 && slot < given.experts ? slot : -1;
    }
    reinterpret_cast<uint4*>(route_of)[Lane()] = {~0U, ~0U, ~0U, ~0U};

    // `peers` is the mask of the routes to the same expert, found with one ballot for each bit of the expert's number.
    // A single token's routes are not compared, since sharing would save nothing worth that time.
    uint64_t peers[2] = {uint64_t{1} << Lane(), uint64_t{1} << kWarpSize << Lane()};
    const bool shares = given.count > given.per_token.value;
    if (shares) peers[0] = peers[1] = Ballot(own[0] >= 0, own[1] >= 0);
#pragma unroll 1
    for (int base = 0; shares && given.experts >> base > 0; base += 4) {
#pragma unroll
      for (int bit = base; bit < base + 4; ++bit) {
        const bool set[2] = {(own[0] >> bit & 1) != 0, (own[1] >> bit & 1) != 0};
        const uint64_t with_bit = Ballot(set[0], set[1]);
#pragma unroll
        for (int half = 0; half < 2; ++half) peers[half] &= set[half] ? with_bit : ~with_bit;
      }
    }
    // An expert's first route is its "leader", and `chosen` lists the experts in the order of their leaders.
    const int leader[2] = {First(peers[0]), First(peers[1])};
    const uint64_t leaders = Ballot(own[0] >= 0 && leader[0] == Lane(), own[1] >= 0 && leader[1] == Lane() + kWarpSize);
    if (Lane() == 0) chosen_count = __popcll(leaders);
    __syncwarp();

#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int route = Lane() + half * kWarpSize;
      experts[route] = -1;
      if (own[half] < 0) continue;
      const int token = given.per_token.Quotient(route);
      uint64_t repeats = peers[half] & ~uint64_t{0} >> (kMatvecRoutes - given.per_token.value)
                                                           << token * given.per_token.value;
      if (First(repeats) != route) continue;
      const int place = __popcll(leaders & ~(~uint64_t{0} << leader[half]));
      experts[route] = own[half];
      if (leader[half] == route) chosen[place] = own[half];
      route_of[place][token] = static_cast<int8_t>(route);
#pragma unroll 1
      while ((repeats &= repeats - 1) != 0) weights[route] += weights[First(repeats)];
    }
  }

 private:
  // Masks have a bit for each route.
  __device__ static uint64_t Ballot(bool low, bool high) {
    return __ballot_sync(kAllLanes, low) | uint64_t{__ballot_sync(kAllLanes, high)} << kWarpSize;
  }
  __device__ static int First(uint64_t routes) { return __ffsll(static_cast<long long>(routes)) - 1; }
};

}  // namespace moiety::cuda::MOIETY_TIER
