// LoRA inside the matrix-vector kernels, where a kernel of its own would take as long as the base product.
//
// The grid's first blocks shrink (multiply the tokens by A) and count themselves in global memory when done. Every
// other block has one extra warp, which waits for that count and expands (multiplies by B) while the other warps stream
// the base weights. Blocks start in order, so a waiting block never keeps a shrinking one off the GPU.
#pragma once

#include "kernels/cuda/common/gemm/stream.cuh"

namespace moiety::cuda::MOIETY_TIER {

// The adapters of a product of up to 8 tokens, as the kernels of matvec.cu take them.
struct FewAdapters {
  Adapters adapters;
  int tokens;
  int per_token;
  int shrinkers;  // How many blocks shrink: one for each route, part, and 16 rows of A.
  // [route][part][token][max_rank]. Of the routes that share an expert and an adapter, only the first, their "leading"
  // route, is filled in.
  Bf16* shrunk;
  // Counts finished shrinking blocks in its high 32 bits, and all finished blocks in its low 32. The last block resets
  // it to zero.
  unsigned long long* progress;
  Stream stream;  // How the shrinking blocks read A, which is BF16 whatever the format of the base weight.
};

// Of the routes in the bit mask `routes`, those that belong to `token`.
__device__ __forceinline__ unsigned RoutesOfToken(unsigned routes, int per_token, int token) {
  return routes & (kAllLanes >> (kWarpSize - per_token) << (token * per_token));
}

// Counts this block as finished. One thread of every block must call, after WaitForInputs() and after the block's wait
// for the shrinking blocks, if it has one.
__device__ __forceinline__ void CountBlock(const FewAdapters& p) {
  const unsigned long long step = blockIdx.x < p.shrinkers ? (1ULL << 32) + 1 : 1;
  if (static_cast<unsigned>(atomicAdd(p.progress, step)) + 1 == gridDim.x) atomicExch(p.progress, 0);
}

// A shrinking block's task: 16 rows of A, for one route and part.
struct ShrinkTask {
  __device__ explicit ShrinkTask(const FewAdapters& p) {
    const int pieces = (p.adapters.max_rank + kSkinnyOutputs - 1) / kSkinnyOutputs;
    first = blockIdx.x % pieces * kSkinnyOutputs;
    part = blockIdx.x / pieces % p.adapters.parts;
    route = blockIdx.x / pieces / p.adapters.parts;
  }

  int route;
  int part;
  int first;  // The first of those rows.
};

// The adapters of all routes, held by one warp: lane l has that of route l.
class LaneAdapters {
 public:
  // `expert` is -1 for a lane without a route, or whose route does not concern this block.
  __device__ LaneAdapters(const FewAdapters& p, int expert) : p_(p) {
    const int slot = expert >= 0 ? __ldcg(p.adapters.token_slots + Lane() / p.per_token) : -1;
    matrix_ = slot >= 0 ? slot * p.adapters.experts + expert : -1;
    peers_ = __match_any_sync(kAllLanes, matrix_);
  }

  // Does a shrinking block's task. The whole block must call. `x` has every token's input to the expert of the task's
  // route.
  __device__ __forceinline__ void Shrink(const ShrinkTask& task, const Bf16* x, int in) const {
    const int matrix = __shfl_sync(kAllLanes, Leads() ? matrix_ : -1, task.route);
    const LoraFactors f = matrix >= 0 ? *Record(matrix, task.part) : LoraFactors{};
    if (task.first < f.rank) {
      const StreamedRows a = {f.a, in};
      const auto locate = [&](int i) { return a.At<PlainBuffer>(task.first, task.first + 8, x, i); };
      float sums[4] = {};
      p_.stream.Multiply<PlainBuffer>(PlainBuffer::SpansOf(in), f.a_rows - task.first, locate, sums);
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

  // Adds the adapter terms of all routes to `sums`, whose 16 rows are the 8 weight rows from `low` on and the 8 from
  // `high` on. The adapter bias of this lane's route is multiplied by `bias_weight`. One warp calls.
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
    int first;  // The weight row that B's first row adds to.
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

  // Adds B * shrunk for every leading route. Each Mma covers 16 of one route's LoRA rank, and the loads for kAtOnce of
  // them are in flight together.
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
    int done = 0;  // How much of the LoRA rank of the first route in `left` is done.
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
  int matrix_;      // This lane's adapter slot and expert, as an index into the table, or -1.
  unsigned peers_;  // The mask of the lanes that have the same matrix_.
};

}  // namespace moiety::cuda::MOIETY_TIER
