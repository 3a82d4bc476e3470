// Attention over entries of 512 or 512 + 64 that all heads share, for single tokens and spans alike.
//
// A block has one to four teams of four warps, and each team 16 queries. A step covers 64 entries of their Reach: a
// warp scores 16, the team shares the weights, and each warp sums a quarter of the outputs. Steps start at fixed
// entries, so a query's bits depend on nothing else unless its row is split among blocks.
#include "kernels/cuda/attention/tiles.cuh"
#include "kernels/cuda/attention/work.cuh"

namespace moiety::cuda {
namespace {

constexpr int kTeamWarps = 4;
constexpr int kTeamThreads = kTeamWarps * kWarpSize;
constexpr int kMostTeams = 4;
constexpr int kMostSplits = 16;
constexpr int kStepTokens = kTeamWarps * kWarpRows;
constexpr int kWarpOutputs = kFastLatentValueWidth / kTeamWarps;
constexpr int kJoinThreads = kFastLatentValueWidth / kChunk;

template <int kWidth>
struct alignas(128) TeamMemory {
  Bf16 queries[kWarpRows][kWidth];
  Bf16 weights[kWarpRows][kStepTokens];
  float4 exchange[kWarpRows];  // A number from each warp.
};
template <int kWidth>
constexpr int kStagesBytes = 2 * kStepTokens* Tile<kWidth>::kRowBytes;

// Eight neighbouring lanes start to copy a row, or zeros if not `valid`.
template <int kWidth>
__device__ __forceinline__ void CopyRowAsync(Tile<kWidth> to, int row, const Bf16* from, bool valid) {
  const unsigned lane = threadIdx.x % 8;
#pragma unroll
  for (int i = 0; i < kWidth / 64; ++i) CopyAsync16(to.At(row, lane) + i * 128, from + (8 * i + lane) * kChunk, valid);
}

// Gives each of a team's warps the numbers that all four have for this thread's two rows.
__device__ __forceinline__ void Exchange(float4 (&memory)[kWarpRows], const float (&own)[2], float4 (&all)[2]) {
  const int row = threadIdx.x % kWarpSize / 4;
  const int member = threadIdx.x / kWarpSize % kTeamWarps;
  if (threadIdx.x % 4 < 2) {
    reinterpret_cast<float*>(&memory[row + threadIdx.x % 4 * 8])[member] = threadIdx.x % 4 == 0 ? own[0] : own[1];
  }
  __syncthreads();
  all[0] = memory[row];
  all[1] = memory[row + 8];
}

template <int kWidth>
__device__ __forceinline__ void AttendStep(TeamMemory<kWidth>& memory, Tile<kWidth> tokens, int position,
                                           const Visible& visible, float scale, RunningOutput<kWarpOutputs>& output) {
  const int member = threadIdx.x / kWarpSize % kTeamWarps;
  const Tile<kWidth> queries = {SharedAddress(memory.queries)};
  const Tile<kStepTokens> weights = {SharedAddress(memory.weights)};
  float scores[2][4] = {};
#pragma unroll
  for (int step = 0; step < kWidth / 16; ++step) {
    uint32_t left[4];
    uint32_t right[4];
    queries.LoadLeft(step, left);
    tokens.From(member * kWarpRows).LoadRightByOutput(step, right);
    Mma(scores[0], left, right[0], right[1]);
    Mma(scores[1], left, right[2], right[3]);
  }
  Mask(scores, position + member * kWarpRows, visible);
  float4 maxima[2];
  Exchange(memory.exchange, {RowMax(scores, 0), RowMax(scores, 1)}, maxima);
  const auto highest = [](const float4& four) { return fmaxf(fmaxf(four.x, four.y), fmaxf(four.z, four.w)); };
  output.Weigh(scores, {highest(maxima[0]), highest(maxima[1])}, scale);
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const int n = i / 2;
    const int half = i % 2;
    StoreShared(weights.At(threadIdx.x % kWarpSize / 4 + 8 * half, 2 * member + n) + threadIdx.x % 4 * 4,
                PackBf16(scores[n][2 * half], scores[n][2 * half + 1]));
  }
  __syncthreads();
  const Tile<kWidth> values = {tokens.address + member * kWarpOutputs * static_cast<int>(sizeof(Bf16))};
#pragma unroll
  for (int page = 0; page < kTeamWarps; ++page) {
    uint32_t left[4];
    weights.LoadLeft(page, left);
    output.Accumulate(left, values.From(page * kWarpRows));
  }
}

__device__ __forceinline__ QueryTile RowTile(const Rows& rows, int heads, int size) {
  const int tiles = (heads + size - 1) / size;
  const int row = blockIdx.x / tiles;
  const int first = blockIdx.x % tiles * size;
  return {{row, 1, rows.positions[row]}, heads, first, min(heads - first, size)};
}

template <int kWidth>
__global__ void __launch_bounds__(kMostTeams* kTeamThreads, 1)
    LatentKernel(Rows rows, LatentProblem problem, bool by_rows, Partials partials) {
  extern __shared__ __align__(128) char latent_memory[];
  LaunchDependents();
  const int teams = blockDim.x / kTeamThreads;
  const int team = threadIdx.x / kTeamThreads;
  const int member = threadIdx.x / kWarpSize % kTeamWarps;
  const int lane = threadIdx.x % kWarpSize;
  const Tile<kWidth> stages = {SharedAddress(latent_memory)};
  auto& memory = reinterpret_cast<TeamMemory<kWidth>*>(latent_memory + kStagesBytes<kWidth>)[team];
  WaitForInputs();
  const QueryTile tile = by_rows ? RowTile(rows, problem.heads, teams * kWarpRows)
                                 : FindSpanTile(rows, problem.heads, teams * kWarpRows, gridDim.x - 1 - blockIdx.x);
  if (tile.count <= 0) return;
  const Reach& reach = problem.reach;
  const int sequence = rows.sequences[tile.span.first_row];
  const int last_position = tile.Position(tile.count);
  const int length = sequence < 0 ? 0 : reach.Count(last_position);
  const int split_tokens = (length + partials.splits * kStepTokens - 1) / (partials.splits * kStepTokens) * kStepTokens;
  const int begin = blockIdx.y * split_tokens;
  const int end = min(begin + split_tokens, length);

  // A warp's lanes find the 16 entries that it scores; the teams share out their copying, four rows at a time.
  const auto find = [&](int first) -> const Bf16* {
    const int index = first + member * kWarpRows + lane % kWarpRows;
    return index < end ? reach.Entry<Bf16>(tile.span.first_row, sequence, last_position, index) : problem.queries;
  };
  const auto fetch = [&](int first, const Bf16* found) {
#pragma unroll 1
    for (int quad = team; quad < kWarpRows / 4; quad += teams) {
      const int row = 4 * quad + lane / 8;
      const auto* from = reinterpret_cast<const Bf16*>(__shfl_sync(kAllLanes, reinterpret_cast<uint64_t>(found), row));
      CopyRowAsync(stages.From(first % (2 * kStepTokens) + member * kWarpRows), row, from,
                   first + member * kWarpRows + row < end);
    }
    CommitCopies();
  };
  if (begin < end) {
    const int row = 4 * member + lane / 8;
    const int query = team * kWarpRows + row;
    CopyRowAsync<kWidth>({SharedAddress(memory.queries)}, row,
                         problem.queries + tile.Row(query) * problem.query_stride + tile.Head(query) * kWidth,
                         query < tile.count);
    fetch(begin, find(begin));
  }
  const int first_query = team * kWarpRows + lane / 4;
  const Visible visible = {
      {0, 0}, {reach.Count(tile.Position(first_query)) - 1, reach.Count(tile.Position(first_query + 8)) - 1}};
  RunningOutput<kWarpOutputs> output;
  for (int first = begin; first < end; first += kStepTokens) {
    const Bf16* next = find(first + kStepTokens);
    WaitForCopies<0>();
    __syncthreads();
    if (first + kStepTokens < end) fetch(first + kStepTokens, next);
    AttendStep(memory, stages.From(first % (2 * kStepTokens)), first, visible, problem.scale * kLog2E, output);
  }

  output.SumLanes();
  float4 sums[2];
  Exchange(memory.exchange, output.sum, sums);
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int query = first_query + 8 * half;
    if (query >= tile.count) continue;
    output.sum[half] = sums[half].x + sums[half].y + sums[half].z + sums[half].w;
    if (partials.splits == 1) {
      output.Finish(
          half, SinkOf(problem.sinks, tile.Head(query)),
          problem.out + tile.Row(query) * problem.out_stride + tile.Head(query) * kWidth + member * kWarpOutputs);
      continue;
    }
    const int head = tile.Row(query) * problem.heads + tile.Head(query);
    output.Store(half, partials.Values(head, blockIdx.y) + member * kWarpOutputs);
    if (member == 0 && lane % 4 == 0) *partials.MaxAndSum(head, blockIdx.y) = {output.max[half], output.sum[half]};
  }
}

__global__ void __launch_bounds__(kJoinThreads) JoinKernel(Partials partials, LatentProblem problem) {
  LaunchDependents();
  const int row = blockIdx.x / problem.heads;
  const int head = blockIdx.x % problem.heads;
  const int col = threadIdx.x * kChunk;
  const float sink = SinkOf(problem.sinks, head);
  WaitForInputs();
  partials.Joined(blockIdx.x, col, partials.splits)
      .Finish(sink, problem.out + row * problem.out_stride + head * problem.width + col);
}

template <int kWidth>
void LaunchLatent(Context& context, dim3 grid, int teams, const Rows& rows, const LatentProblem& problem, bool by_rows,
                  const Partials& partials) {
  const int bytes = kStagesBytes<kWidth> + teams * static_cast<int>(sizeof(TeamMemory<kWidth>));
  Launch(context, "attend_latent", LatentKernel<kWidth>, {grid, Blocks(teams * kTeamThreads), bytes}, rows, problem,
         by_rows, partials);
}

auto LauncherOf(const LatentProblem& problem) {
  return problem.width == kFastLatentWidth ? LaunchLatent<kFastLatentWidth> : LaunchLatent<kFastLatentValueWidth>;
}

// The first `count` rows, each on its own.
void AttendByRows(Context& context, const Rows& rows, int count, const LatentProblem& problem) {
  // Large teams read the cache less often; small ones and splits keep more multiprocessors busy.
  const int most_splits = context.deterministic() ? 1 : kMostSplits;
  int teams = std::min<int>(CeilDiv(problem.heads, kWarpRows), kMostTeams);
  const auto tiles = [&] { return count * CeilDiv(problem.heads, teams * kWarpRows); };
  while (teams > 1 && 2 * tiles() * std::min(most_splits, 2) <= context.multiprocessors()) teams /= 2;
  const int splits = std::clamp<int>(context.multiprocessors() / tiles(), 1, most_splits);
  const int heads = count * problem.heads;
  Scratch scratch(context);
  const Partials partials(scratch, heads, splits, kFastLatentValueWidth);
  LauncherOf(problem)(context, {Blocks(tiles()), Blocks(splits)}, teams, rows, problem, true, partials);
  if (splits > 1) Launch(context, "join_splits", JoinKernel, {Blocks(heads), kJoinThreads}, partials, problem);
}

}  // namespace

void AttendLatent(Context& context, const Rows& rows, const LatentProblem& problem) {
  const int single_rows = problem.reach.same_for_all_rows() ? rows.decode_rows : rows.rows;
  if (single_rows > 0) AttendByRows(context, rows, single_rows, problem);
  if (single_rows == rows.rows) return;
  Scratch scratch(context);
  LauncherOf(problem)(context, Blocks(CountSpanTiles(rows, problem.heads, kMostTeams * kWarpRows)), kMostTeams, rows,
                      problem, false, Partials(scratch, 0, 1, 0));
}

}  // namespace moiety::cuda
