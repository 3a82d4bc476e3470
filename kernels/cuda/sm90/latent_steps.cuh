// The loop of latent attention (attention/latent.cuh), with wgmma. A step has 64 entries, of which each warpgroup
// scores half. The two exchange their softmax weights through shared memory.
#pragma once

#include "kernels/cuda/common/attention/latent.cuh"
#include "kernels/cuda/sm90/hopper.cuh"

namespace moiety::cuda::sm90 {

inline constexpr int kGroupEntries = kSide / 2;
inline constexpr int kPanelBytes = kSide * kTileRowBytes;

// Queries and entries are stored as panels of 64 columns, each a swizzled tile as swizzle.cuh defines it. The two
// stages hold this step's entries and the next one's.
template <int kWidth>
struct LatentMemory {
  char queries[kWidth / kSide][kPanelBytes];
  char stages[2][kWidth / kSide][kPanelBytes];
  char weights[kPanelBytes];
  float exchange[kSide][2];  // For each query, a number from each warpgroup.
};

// The two rows of a panel that this thread helps to copy.
__device__ __forceinline__ int CopiedRow(int half) { return threadIdx.x / 8 + half * (kLatentThreads / 8); }

// This thread's share of copying 64 rows into panels: in two rows, one 16-byte chunk of each panel. Each such chunk is
// a "part". Rows that are not `valid` become zeros.
template <int kWidth>
struct RowCopy {
  static constexpr int kParts = 2 * kWidth / kSide;
  uint32_t panels;
  const Bf16* from[2];
  bool valid[2];

  __device__ __forceinline__ void Start(int part) const {
    const int chunk = threadIdx.x % 8;
    const int half = part / (kParts / 2);
    const int panel = part % (kParts / 2);
    CopyAsync16(panels + Swizzled(CopiedRow(half), chunk) + panel * kPanelBytes,
                from[half] + panel * kSide + chunk * kChunk, valid[half]);
  }
  __device__ __forceinline__ void StartAll() const {
#pragma unroll
    for (int part = 0; part < kParts; ++part) Start(part);
    CommitCopies();
  }
};

// d [64, 256] += a [64, 16] b [16, 256], where b is 16 rows of four consecutive panels.
__device__ __forceinline__ void WgmmaByRows(float (&d)[kGroupOutputs / 2], uint64_t a, uint64_t b) {
  asm volatile("wgmma.mma_async.sync.aligned.m64n256k16.f32.bf16.bf16 {" MOIETY_NAMES_128 "}, %0, %1, 1, 1, 1, 0, 1;"
               : "+l"(a), "+l"(b), MOIETY_SUMS_128(0));
}

// Each warpgroup has a number, `own`, for each of this thread's two queries. This returns both warpgroups' numbers.
__device__ __forceinline__ void Exchange(float (&memory)[kSide][2], const float (&own)[2], float2 (&both)[2]) {
  if (const int half = threadIdx.x % 4; half < 2) {
    memory[OwnRow(half)][threadIdx.x / kWarpgroupSize] = half == 0 ? own[0] : own[1];
  }
  __syncthreads();
#pragma unroll
  for (int half = 0; half < 2; ++half) both[half] = {memory[OwnRow(half)][0], memory[OwnRow(half)][1]};
}

// One step of the online softmax, over the 64 entries from `first`, which are at the shared address `entries`. It also
// starts the `next` step's copies. Issuing a copy stalls while memory is busy, so they are spread between the wgmma
// instructions.
template <int kWidth>
__device__ __forceinline__ void AttendStep(LatentMemory<kWidth>& memory, uint32_t entries, int first,
                                           const RowCopy<kWidth>& next, const Visible& visible, float scale,
                                           RunningOutput<kGroupOutputs>& output) {
  const int group = threadIdx.x / kWarpgroupSize;
  const TileDescriptor queries(SharedAddress(memory.queries));
  const TileDescriptor keys(entries + group * kGroupEntries * kTileRowBytes);
  float scores[kGroupEntries / 8][4] = {};
  BeginWgmma(Flat(scores));
#pragma unroll
  for (int step = 0; step < kWidth / 16; ++step) {
    const int offset = step / 4 * kPanelBytes + step % 4 * 32;
    Wgmma(Flat(scores), queries.At(offset), keys.At(offset));
    if (step % 2 == 1) next.Start(step / 2);
  }
  CommitCopies();
  FinishWgmma(Flat(scores));

  Mask(scores, first + group * kGroupEntries, visible);
  float2 maxima[2];
  Exchange(memory.exchange, {RowMax(scores, 0), RowMax(scores, 1)}, maxima);
  output.Weigh(scores, {fmaxf(maxima[0].x, maxima[0].y), fmaxf(maxima[1].x, maxima[1].y)}, scale);
  const uint32_t weights = SharedAddress(memory.weights);
#pragma unroll
  for (int i = 0; i < kGroupEntries / 4; ++i) {
    const int n = i / 2;
    const int half = i % 2;
    StoreShared(weights + Swizzled(OwnRow(half), group * (kGroupEntries / 8) + n) + threadIdx.x % 4 * 4,
                PackBf16(scores[n][2 * half], scores[n][2 * half + 1]));
  }
  FenceAsyncProxy();
  __syncthreads();

  const TileDescriptor left(weights);
  const TileDescriptor<8 * kTileRowBytes, kPanelBytes> values(entries + group * (kGroupOutputs / kSide) * kPanelBytes);
  BeginWgmma(Flat(output.values));
#pragma unroll
  for (int step = 0; step < kSide / 16; ++step) {
    WgmmaByRows(Flat(output.values), left.At(step * 32), values.At(step * 16 * kTileRowBytes));
  }
  FinishWgmma(Flat(output.values));
}

template <int kWidth>
__device__ __forceinline__ void AttendEntries(const LatentProblem& problem, const LatentShare& share,
                                              LatentMemory<kWidth>& memory, RunningOutput<kGroupOutputs>& output) {
  const int begin = share.begin;
  const int end = share.end;
  const auto stage_of = [&](int first) { return SharedAddress(memory.stages[first / kSide % 2]); };
  const auto find = [&](int first) {
    RowCopy<kWidth> copy = {stage_of(first)};
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int index = first + CopiedRow(half);
      copy.valid[half] = index < end;
      copy.from[half] = share.Entry(problem, index);
    }
    return copy;
  };
  if (begin < end) {
    RowCopy<kWidth> queries = {SharedAddress(memory.queries)};
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int query = CopiedRow(half);
      queries.valid[half] = query < share.tile.count;
      queries.from[half] = share.Query(problem, query, kWidth);
    }
    const RowCopy<kWidth> entries = find(begin);
    queries.StartAll();
    entries.StartAll();
  }
  const Visible visible = share.OwnVisible(problem.reach);
#pragma unroll 1
  for (int first = begin; first < end; first += kSide) {
    const RowCopy<kWidth> next = find(first + kSide);
    WaitForCopies<0>();
    FenceAsyncProxy();
    __syncthreads();
    AttendStep(memory, stage_of(first), first, next, visible, problem.scale * kLog2E, output);
  }
  WaitForCopies<0>();

  output.SumLanes();
  float2 sums[2];
  Exchange(memory.exchange, output.sum, sums);
#pragma unroll
  for (int half = 0; half < 2; ++half) output.sum[half] = sums[half].x + sums[half].y;
}

}  // namespace moiety::cuda::sm90
