// Tensor-core attention in which all heads share their keys, and a value is the first 512 channels of its key. A key
// has 512 channels, or 512 + 64 with RoPE. This serves latent and gathered attention, for decode and prefill rows.
//
// A block takes 64 queries: heads of one row, or (token, head) pairs of a span whose rows see the same entries. It goes
// through their cache entries (see kernels/reach.h) in steps of 64, with an online softmax. In a step, each of its two
// warpgroups scores half of the entries. They exchange the softmax weights through shared memory, and then each sums
// half of the output channels.
//
// With few rows, a row's entries are split among several blocks, and JoinKernel merges their results. Without such
// splits, steps start at fixed entries, so a query's result does not depend on the rest of the batch.
#include "kernels/cuda/attention/tiles.cuh"
#include "kernels/cuda/attention/work.cuh"
#include "kernels/cuda/gemm/hopper.cuh"

namespace moiety::cuda::inline MOIETY_TIER {
namespace {

constexpr int kSide = 64;  // A block's queries, a step's entries, and a panel's columns.
constexpr int kThreads = 2 * kWarpgroupSize;
constexpr int kGroupEntries = kSide / 2;
constexpr int kGroupOutputs = kFastLatentValueWidth / 2;
constexpr int kPanelBytes = kSide * kTileRowBytes;
constexpr int kMostSplits = 32;
constexpr int kJoinThreads = kFastLatentValueWidth / kChunk;

// Queries and entries are stored as panels of 64 columns, each a swizzled tile as hopper.cuh defines it. The two stages
// hold this step's entries and the next one's.
template <int kWidth>
struct Memory {
  char queries[kWidth / kSide][kPanelBytes];
  char stages[2][kWidth / kSide][kPanelBytes];
  char weights[kPanelBytes];
  float exchange[kSide][2];  // For each query, a number from each warpgroup.
};

// The two rows of a panel that this thread helps to copy, and the two that it has results for.
__device__ __forceinline__ int CopiedRow(int half) { return threadIdx.x / 8 + half * (kThreads / 8); }
__device__ __forceinline__ int OwnRow(int half) {
  return threadIdx.x % kWarpgroupSize / kWarpSize * kWarpRows + threadIdx.x % kWarpSize / 4 + 8 * half;
}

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
__device__ __forceinline__ void AttendStep(Memory<kWidth>& memory, uint32_t entries, int first,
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

__device__ __forceinline__ QueryTile RowTile(const AttentionRows& rows, int heads) {
  const int tiles = (heads + kSide - 1) / kSide;
  const int row = blockIdx.x / tiles;
  const int first = blockIdx.x % tiles * kSide;
  return {{row, 1, rows.positions[row]}, heads, first, min(heads - first, kSide)};
}

// How many of a row's `length` entries each split takes: a multiple of 64. The first split always runs, and the others
// only if they have entries.
__device__ __forceinline__ int SplitLength(int length, int splits) {
  return (max(length - 1, 0) / (splits * kSide) + 1) * kSide;
}

template <int kWidth>
__global__ void __launch_bounds__(kThreads, 1)
    LatentKernel(AttentionRows rows, LatentProblem problem, bool by_rows, Partials partials) {
  extern __shared__ __align__(1024) char latent_memory[];
  LaunchDependents();
  auto& memory = *reinterpret_cast<Memory<kWidth>*>(latent_memory);
  WaitForInputs();
  const QueryTile tile =
      by_rows ? RowTile(rows, problem.heads) : FindSpanTile(rows, problem.heads, kSide, gridDim.x - 1 - blockIdx.x);
  if (tile.count <= 0) return;
  const Reach& reach = problem.reach;
  const int sequence = rows.sequences[tile.span.first_row];
  const int last_position = tile.Position(tile.count);
  const int length = __shfl_sync(kAllLanes, sequence < 0 ? 0 : reach.Count(last_position), 0);
  const int begin = blockIdx.y * SplitLength(length, partials.splits);
  const int end = min(begin + SplitLength(length, partials.splits), length);
  if (begin >= end && blockIdx.y > 0) return;

  const auto stage_of = [&](int first) { return SharedAddress(memory.stages[first / kSide % 2]); };
  const auto find = [&](int first) {
    RowCopy<kWidth> copy = {stage_of(first)};
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int index = first + CopiedRow(half);
      copy.valid[half] = index < end;
      copy.from[half] =
          index < end ? reach.Entry<Bf16>(tile.span.first_row, sequence, last_position, index) : problem.queries;
    }
    return copy;
  };
  if (begin < end) {
    RowCopy<kWidth> queries = {SharedAddress(memory.queries)};
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int query = CopiedRow(half);
      queries.valid[half] = query < tile.count;
      queries.from[half] = problem.queries + tile.Row(query) * problem.query_stride + tile.Head(query) * kWidth;
    }
    const RowCopy<kWidth> entries = find(begin);
    queries.StartAll();
    entries.StartAll();
  }
  const Visible visible = {{0, 0},
                           {reach.Count(tile.Position(OwnRow(0))) - 1, reach.Count(tile.Position(OwnRow(1))) - 1}};
  RunningOutput<kGroupOutputs> output;
#pragma unroll 1
  for (int first = begin; first < end; first += kSide) {
    const RowCopy<kWidth> next = find(first + kSide);
    WaitForCopies<0>();
    FenceAsyncProxy();
    __syncthreads();
    AttendStep(memory, stage_of(first), first, next, visible, problem.scale * kLog2E, output);
  }
  WaitForCopies<0>();

  const int group = threadIdx.x / kWarpgroupSize;
  output.SumLanes();
  float2 sums[2];
  Exchange(memory.exchange, output.sum, sums);
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    if (OwnRow(half) >= tile.count) continue;
    const int row = tile.Row(OwnRow(half));
    const int head = tile.Head(OwnRow(half));
    output.sum[half] = sums[half].x + sums[half].y;
    if (partials.splits == 1) {
      output.Finish(half, SinkOf(problem.sinks, head),
                    problem.out + row * problem.out_stride + head * kWidth + group * kGroupOutputs);
      continue;
    }
    output.Store(half, partials.Values(row * problem.heads + head, blockIdx.y) + group * kGroupOutputs);
    if (group == 0 && threadIdx.x % 4 == 0) {
      *partials.MaxAndSum(row * problem.heads + head, blockIdx.y) = {output.max[half], output.sum[half]};
    }
  }
}

__global__ void __launch_bounds__(kJoinThreads)
    JoinKernel(AttentionRows rows, LatentProblem problem, Partials partials) {
  LaunchDependents();
  const int row = blockIdx.x / problem.heads;
  const int head = blockIdx.x % problem.heads;
  const int col = threadIdx.x * kChunk;
  const float sink = SinkOf(problem.sinks, head);
  WaitForInputs();
  const int length = rows.sequences[row] < 0 ? 0 : problem.reach.Count(rows.positions[row]);
  partials.Joined(blockIdx.x, col, max(length - 1, 0) / SplitLength(length, partials.splits) + 1)
      .Finish(sink, problem.out + row * problem.out_stride + head * problem.width + col);
}

void LaunchLatent(Context& context, int64_t tiles, const AttentionRows& rows, const LatentProblem& problem,
                  bool by_rows, const Partials& partials) {
  const bool wide = problem.width == kFastLatentWidth;
  const int bytes = wide ? sizeof(Memory<kFastLatentWidth>) : sizeof(Memory<kFastLatentValueWidth>);
  Launch(context, "attend_latent", wide ? LatentKernel<kFastLatentWidth> : LatentKernel<kFastLatentValueWidth>,
         {{Blocks(tiles), Blocks(partials.splits)}, kThreads, bytes}, rows, problem, by_rows, partials);
}

// Attends for the first `count` rows, with blocks that each take heads of a single row.
void AttendByRows(Context& context, const AttentionRows& rows, int count, const LatentProblem& problem) {
  const int64_t tiles = count * CeilDiv(problem.heads, kSide);
  const int splits = context.deterministic() ? 1 : std::clamp<int>(context.multiprocessors() / tiles, 1, kMostSplits);
  const int heads = count * problem.heads;
  Scratch scratch(context);
  const Partials partials(scratch, heads, splits, kFastLatentValueWidth);
  LaunchLatent(context, tiles, rows, problem, true, partials);
  if (splits > 1) Launch(context, "join_splits", JoinKernel, {Blocks(heads), kJoinThreads}, rows, problem, partials);
}

}  // namespace

void AttendLatent(Context& context, const AttentionRows& rows, const LatentProblem& problem) {
  const int single_rows = problem.reach.same_for_all_rows() ? rows.decode_rows : rows.rows;
  if (single_rows > 0) AttendByRows(context, rows, single_rows, problem);
  if (single_rows == rows.rows) return;
  Scratch scratch(context);
  LaunchLatent(context, CountSpanTiles(rows, problem.heads, kSide), rows, problem, false, Partials(scratch, 0, 1, 0));
}

}  // namespace moiety::cuda::inline MOIETY_TIER
