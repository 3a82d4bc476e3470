// Adapters inside the kernels for a few tokens, where a kernel of their own would take as long as the product.
//
// The grid's first blocks shrink, and count in global memory. Each other block has one more warp, which waits for that
// count and expands while the rest stream the weights. Blocks start in order, so those awaited are never shut out.
#pragma once

#include "kernels/cuda/gemm/stream.cuh"

namespace moiety::cuda {

struct FewAdapters {
  Adapters adapters;
  int tokens;
  int per_token;
  int shrinkers;  // Blocks: for each route, part and 16 of max_rank.
  Bf16* shrunk;   // [route][part][token][max_rank], for the first route of each expert and adapter.
  // Finished shrinkers in the high half, finished blocks in the low. The last block sets it back to zero.
  unsigned long long* progress;
};

// The bits of `routes` that are `token`'s.
__device__ __forceinline__ unsigned RoutesOfToken(unsigned routes, int per_token, int token) {
  return routes & (kAllLanes >> (kWarpSize - per_token) << (token * per_token));
}

// One thread of every block calls, after the wait for the kernel's inputs and any for the shrinkers.
__device__ __forceinline__ void CountBlock(const FewAdapters& p) {
  const unsigned long long step = blockIdx.x < p.shrinkers ? (1ULL << 32) + 1 : 1;
  if (static_cast<unsigned>(atomicAdd(p.progress, step)) + 1 == gridDim.x) atomicExch(p.progress, 0);
}

// What a shrinking block has to do.
struct ShrinkTask {
  __device__ explicit ShrinkTask(const FewAdapters& p) {
    const int pieces = (p.adapters.max_rank + kSkinnyOutputs - 1) / kSkinnyOutputs;
    first = blockIdx.x % pieces * kSkinnyOutputs;
    part = blockIdx.x / pieces % p.adapters.parts;
    route = blockIdx.x / pieces / p.adapters.parts;
  }

  int route;
  int part;
  int first;  // Row of A.
};

// A warp's view of the adapters: lane l has route l.
class LaneAdapters {
 public:
  // `expert` is -1 for a lane without a route, or whose route does not concern this block.
  __device__ LaneAdapters(const FewAdapters& p, int expert) : p_(p) {
    const int slot = expert >= 0 ? __ldcg(p.adapters.token_slots + Lane() / p.per_token) : -1;
    matrix_ = slot >= 0 ? slot * p.adapters.experts + expert : -1;
    peers_ = __match_any_sync(kAllLanes, matrix_);
  }

  // The whole block calls. `x` has the tokens as the task's route sees them.
  __device__ __forceinline__ void Shrink(const ShrinkTask& task, const Stream& stream, const Bf16* x, int in) const {
    const int matrix = __shfl_sync(kAllLanes, Leads() ? matrix_ : -1, task.route);
    const LoraFactors f = matrix >= 0 ? *Record(matrix, task.part) : LoraFactors{};
    if (task.first < f.rank) {
      const Bf16* a = static_cast<const Bf16*>(f.a) + static_cast<int64_t>(task.first) * in;
      const auto locate = [&](int i) {
        return Span{a + i * kSpan, a + 8 * in + i * kSpan, x + i * kSpan, in - i * kSpan};
      };
      float sums[4] = {};
      stream.Multiply(SpansOf(in), f.a_rows - task.first, locate, sums);
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        // Rows past a_rows gave zeros, which fill the rest of the vector.
        const int row = task.first + SumOutput(i);
        if (Warp() != 0 || row >= f.rank || SumToken(i) >= p_.tokens) continue;
        Shrunk(task.route, task.part, SumToken(i))[(f.a_begin + row) % f.rank] = ToBf16(f.scale * sums[i]);
      }
    }
    WaitForInputs();
    if (Warp() != 0) return;
    __threadfence();
    __syncwarp();
    if (Lane() == 0) CountBlock(p_);
  }

  // Adds all routes' terms to `sums`, whose rows are the 8 weight rows from `low` on and the 8 from `high` on. A
  // route's bias counts `bias_weight` times.
  __device__ __forceinline__ void Expand(int low, int high, float bias_weight, float (&sums)[4]) const {
    const Adapters& adapters = p_.adapters;
#pragma unroll 1
    for (int part = 0; part < adapters.parts; ++part) {
      const int begin = PartBegin(adapters, part);
      const int end = part + 1 < adapters.parts ? PartBegin(adapters, part + 1) : INT32_MAX;
      const auto meets = [&](int first) { return first < end && first + 8 > begin; };
      if (!meets(low) && !meets(high)) continue;
      Term own = {};
      if (matrix_ >= 0) {
        const LoraFactors& f = *Record(matrix_, part);
        own = {static_cast<const Bf16*>(f.b), f.bias, f.rank, begin + f.b_begin, f.b_rows};
      }
      AddBiases(own, low, high, bias_weight, p_.per_token, sums);
      AddProducts(own, part, low, high, sums);
    }
  }

 private:
  struct Term {
    const Bf16* b;
    const float* bias;
    int rank;
    int first;  // The weight row of B's first.
    int rows;
  };

  __device__ bool Leads() const { return matrix_ >= 0 && __ffs(peers_) - 1 == Lane(); }
  __device__ const LoraFactors* Record(int matrix, int part) const {
    return p_.adapters.table + static_cast<int64_t>(matrix) * p_.adapters.parts + part;
  }
  __device__ Bf16* Shrunk(int route, int part, int token) const {
    return p_.shrunk + ((route * p_.adapters.parts + part) * p_.tokens + token) * p_.adapters.max_rank;
  }

  __device__ void WaitForShrinkers() const {
    for (int tries = 0;; ++tries) {
      unsigned long long progress;
      asm volatile("ld.acquire.gpu.global.u64 %0, [%1];" : "=l"(progress) : "l"(p_.progress) : "memory");
      if (progress >> 32 == p_.shrinkers) break;
      if (tries == 1 << 26) __trap();
      __nanosleep(64);
    }
    __syncwarp();
  }

  __device__ __forceinline__ static void AddBiases(const Term& own, int low, int high, float weight, int per_token,
                                                   float (&sums)[4]) {
#pragma unroll 1
    for (unsigned left = __ballot_sync(kAllLanes, own.rank > 0 && own.bias != nullptr); left != 0; left &= left - 1) {
      const int route = __ffs(left) - 1;
      const float* bias = FromLane(route, own.bias);
      const int first = FromLane(route, own.first);
      const unsigned rows = FromLane(route, own.rows);
      const float times = FromLane(route, weight);
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const unsigned row = (i < 2 ? low : high) + Lane() / 4 - first;
        if (row < rows && SumToken(i) == route / per_token) sums[i] += times * bias[row];
      }
    }
  }

  // A step is 16 of one leading route's rank. The loads of several are in flight together.
  __device__ __forceinline__ void AddProducts(const Term& own, int part, int low, int high, float (&sums)[4]) const {
    constexpr int kAtOnce = 4;
    const bool works = Leads() && own.rank > 0;
    unsigned left = __ballot_sync(kAllLanes, works);
    if (left == 0) return;
    if (works) {
#pragma unroll
      for (const int first : {low, high}) {
        const int begin = max(first - own.first, 0);
        Prefetch(own.b + static_cast<int64_t>(begin) * own.rank,
                 (min(first - own.first + 8, own.rows) - begin) * int64_t{own.rank}, 0, 1);
      }
    }
    WaitForShrinkers();
    const int token = Lane() / 4;
    int done = 0;  // Of the first route left.
    while (left != 0) {
      uint2 b[kAtOnce][2] = {};
      uint2 x[kAtOnce] = {};
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        if (left == 0) break;
        const int route = __ffs(left) - 1;
        const Bf16* matrix = FromLane(route, own.b);
        const int rank = FromLane(route, own.rank);
        const int first = FromLane(route, own.first);
        const unsigned rows = FromLane(route, own.rows);
        const unsigned peers = FromLane(route, peers_);
        const int element = done + 4 * (Lane() % 4);
#pragma unroll
        for (int half = 0; half < 2; ++half) {
          const unsigned row = (half == 0 ? low : high) + Lane() / 4 - first;
          if (row < rows && element < rank)
            b[i][half] = __ldcg(reinterpret_cast<const uint2*>(matrix + int64_t{row} * rank + element));
        }
        if (token < p_.tokens && element < rank && RoutesOfToken(peers, p_.per_token, token) != 0) {
          x[i] = __ldcg(reinterpret_cast<const uint2*>(Shrunk(route, part, token) + element));
        }
        done += 16;
        if (done >= rank) {
          done = 0;
          left &= left - 1;
        }
      }
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) Mma(sums, {b[i][0].x, b[i][1].x, b[i][0].y, b[i][1].y}, x[i].x, x[i].y);
    }
  }

  const FewAdapters& p_;
  int matrix_;      // The slot and expert, as an index of the table; or -1.
  unsigned peers_;  // The lanes with the same.
};

}  // namespace moiety::cuda
