// Attention over a latent cache of 512 + 64, for single tokens and spans alike.
//
// A block has one to four teams of four warps, and each team 16 queries. A step covers four pages: a warp scores one
// page, the team shares the weights, and each warp sums a quarter of the outputs. Steps start at fixed positions, so a
// query's bits depend on nothing else unless its row is split among blocks.
#include "kernels/cuda/attention/tiles.cuh"
#include "kernels/cuda/attention/work.cuh"

namespace moiety::cuda {
namespace {

constexpr int kWidth = kFastLatentWidth;
constexpr int kTeamWarps = 4;
constexpr int kTeamThreads = kTeamWarps * kWarpSize;
constexpr int kMostTeams = 4;
constexpr int kMostSplits = 16;
constexpr int kStepTokens = kTeamWarps * kPageSize;
constexpr int kWarpOutputs = kFastLatentValueWidth / kTeamWarps;
constexpr int kJoinThreads = kFastLatentValueWidth / kChunk;

struct alignas(128) TeamMemory {
  Bf16 queries[kWarpRows][kWidth];
  Bf16 weights[kWarpRows][kStepTokens];
  float4 exchange[kWarpRows];  // A number from each warp.
};
constexpr int kStagesBytes = 2 * kStepTokens * Tile<kWidth>::kRowBytes;

// Starts to copy 16 dense rows, as one of `threads` threads. Those from `count` on become zeros.
__device__ __forceinline__ void CopyRowsAsync(Tile<kWidth> to, const Bf16* from, int count, int thread, int threads) {
#pragma unroll 3
  for (unsigned i = thread; i < kWarpRows * to.kRowChunks; i += threads) {
    const int row = i / to.kRowChunks;
    CopyAsync16(to.At(row, i % to.kRowChunks), row < count ? from + i * kChunk : from, row < count);
  }
}

// Gives each of a team's warps the numbers that all four have for this thread's two rows.
__device__ __forceinline__ void Exchange(TeamMemory& memory, const float (&own)[2], float4 (&all)[2]) {
  const int row = threadIdx.x % kWarpSize / 4;
  const int member = threadIdx.x / kWarpSize % kTeamWarps;
  if (threadIdx.x % 4 < 2) {
    reinterpret_cast<float*>(&memory.exchange[row + threadIdx.x % 4 * 8])[member] =
        threadIdx.x % 4 == 0 ? own[0] : own[1];
  }
  __syncthreads();
  all[0] = memory.exchange[row];
  all[1] = memory.exchange[row + 8];
}

__device__ __forceinline__ void AttendStep(TeamMemory& memory, Tile<kWidth> tokens, int position,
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
    tokens.From(member * kPageSize).LoadRightByOutput(step, right);
    Mma(scores[0], left, right[0], right[1]);
    Mma(scores[1], left, right[2], right[3]);
  }
  Mask(scores, position + member * kPageSize, visible);
  float4 maxima[2];
  Exchange(memory, {RowMax(scores, 0), RowMax(scores, 1)}, maxima);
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
    output.Accumulate(left, values.From(page * kPageSize));
  }
}

__device__ __forceinline__ QueryTile DecodeTile(const Rows& rows, int heads, int size) {
  const int tiles = (heads + size - 1) / size;
  const int row = blockIdx.x / tiles;
  const int first = blockIdx.x % tiles * size;
  return {{row, 1, rows.positions[row]}, heads, first, min(heads - first, size)};
}

__global__ void __launch_bounds__(kMostTeams* kTeamThreads, 1)
    LatentKernel(Rows rows, LatentProblem problem, bool decodes, Partials partials) {
  extern __shared__ __align__(128) char latent_memory[];
  LaunchDependents();
  const int teams = blockDim.x / kTeamThreads;
  const int team = threadIdx.x / kTeamThreads;
  const int member = threadIdx.x / kWarpSize % kTeamWarps;
  const int lane = threadIdx.x % kWarpSize;
  const Tile<kWidth> stages = {SharedAddress(latent_memory)};
  TeamMemory& memory = reinterpret_cast<TeamMemory*>(latent_memory + kStagesBytes)[team];
  WaitForInputs();
  const QueryTile tile = decodes ? DecodeTile(rows, problem.heads, teams * kWarpRows)
                                 : FindSpanTile(rows, problem.heads, teams * kWarpRows, gridDim.x - 1 - blockIdx.x);
  if (tile.count <= 0) return;
  const int sequence = rows.sequences[tile.span.first_row];
  const int length = sequence < 0 ? 0 : tile.Position(tile.count) + 1;
  const int split_tokens = (length + partials.splits * kStepTokens - 1) / (partials.splits * kStepTokens) * kStepTokens;
  const int begin = blockIdx.y * split_tokens;
  const int end = min(begin + split_tokens, length);
  const int64_t first_head = static_cast<int64_t>(tile.span.first_row) * problem.heads + tile.first;

  const auto id_at = [&](int position) {
    return position + member * kPageSize < end ? rows.PagesOf(sequence)[position / kPageSize + member] : 0;
  };
  const auto fetch = [&](int position, int64_t id) {
    CopyRowsAsync(stages.From(position % (2 * kStepTokens) + member * kPageSize),
                  problem.cache + id * kPageSize * kWidth, end - position - member * kPageSize, team * kWarpSize + lane,
                  teams * kWarpSize);
    CommitCopies();
  };
  if (begin < end) {
    CopyRowsAsync({SharedAddress(memory.queries)},
                  problem.queries + (first_head + min(team * kWarpRows, tile.count - 1)) * kWidth,
                  tile.count - team * kWarpRows, threadIdx.x % kTeamThreads, kTeamThreads);
    fetch(begin, id_at(begin));
  }
  const int first_query = team * kWarpRows + lane / 4;
  const Visible visible = {{0, 0}, {tile.Position(first_query), tile.Position(first_query + 8)}};
  RunningOutput<kWarpOutputs> output;
  for (int position = begin; position < end; position += kStepTokens) {
    const int next_id = id_at(position + kStepTokens);
    WaitForCopies<0>();
    __syncthreads();
    if (position + kStepTokens < end) fetch(position + kStepTokens, next_id);
    AttendStep(memory, stages.From(position % (2 * kStepTokens)), position, visible, problem.scale * kLog2E, output);
  }

  output.SumLanes();
  float4 sums[2];
  Exchange(memory, output.sum, sums);
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    if (first_query + 8 * half >= tile.count) continue;
    const int64_t head = first_head + first_query + 8 * half;
    output.sum[half] = sums[half].x + sums[half].y + sums[half].z + sums[half].w;
    if (partials.splits == 1) {
      output.Finish(half, problem.queries + head * kWidth + member * kWarpOutputs);
      continue;
    }
    output.Store(half, partials.Values(head, blockIdx.y) + member * kWarpOutputs);
    if (member == 0 && lane % 4 == 0) *partials.MaxAndSum(head, blockIdx.y) = {output.max[half], output.sum[half]};
  }
}

__global__ void __launch_bounds__(kJoinThreads) JoinKernel(Partials partials, Bf16* out) {
  LaunchDependents();
  WaitForInputs();
  const int col = threadIdx.x * kChunk;
  partials.Joined(blockIdx.x, col, partials.splits).Finish(out + static_cast<int64_t>(blockIdx.x) * kWidth + col);
}

LaunchShape ShapeOf(int64_t tiles, int splits, int teams) {
  return {{Blocks(tiles), Blocks(splits)},
          Blocks(teams * kTeamThreads),
          kStagesBytes + teams * static_cast<int>(sizeof(TeamMemory))};
}

void AttendDecodes(Context& context, const Rows& rows, const LatentProblem& problem) {
  // Large teams read the cache less often; small ones and splits keep more multiprocessors busy.
  const int most_splits = context.deterministic() ? 1 : kMostSplits;
  int teams = std::min<int>(CeilDiv(problem.heads, kWarpRows), kMostTeams);
  const auto tiles = [&] { return rows.decode_rows * CeilDiv(problem.heads, teams * kWarpRows); };
  while (teams > 1 && 2 * tiles() * std::min(most_splits, 2) <= context.multiprocessors()) teams /= 2;
  const int splits = std::clamp<int>(context.multiprocessors() / tiles(), 1, most_splits);
  const int heads = rows.decode_rows * problem.heads;
  Scratch scratch(context);
  const Partials partials(scratch, heads, splits, kFastLatentValueWidth);
  Launch(context, "attend_latent", LatentKernel, ShapeOf(tiles(), splits, teams), rows, problem, true, partials);
  if (splits > 1) Launch(context, "join_splits", JoinKernel, {Blocks(heads), kJoinThreads}, partials, problem.queries);
}

}  // namespace

void AttendLatent(Context& context, const Rows& rows, const LatentProblem& problem) {
  if (rows.decode_rows > 0) AttendDecodes(context, rows, problem);
  Scratch scratch(context);
  Launch(context, "attend_latent", LatentKernel,
         ShapeOf(CountSpanTiles(rows, problem.heads, kMostTeams * kWarpRows), 1, kMostTeams), rows, problem, false,
         Partials(scratch, 0, 1, 0));
}

}  // namespace moiety::cuda
