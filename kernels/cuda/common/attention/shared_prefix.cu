// Attention over the pages that a cohort of decode rows shares (see shared_prefix.cuh). A block takes one
// range of pages and up to 128 of a cohort's queries for one KV head. Every query sees every page, so nothing is
// masked.
#include "kernels/cuda/common/attention/heads.cuh"
#include "kernels/cuda/common/attention/shared_prefix.cuh"
#include "kernels/cuda/common/attention/warpgroup.cuh"

namespace moiety::cuda::MOIETY_TIER {
namespace {

constexpr int kMostRanges = 128;

constexpr int ResidentBlocks(int head_dim) { return head_dim <= 128 ? 2 : 1; }

// The pages that a block takes at a time. It has a warp to copy each one's keys, and another for its values. With the
// widest heads, only half a block fits in the portable tier's shared memory.
constexpr int StepPages(int head_dim) { return kHopper || head_dim <= 128 ? kSharedStepPages : kSharedStepPages / 2; }
constexpr int BlockThreads(int head_dim) { return 2 * StepPages(head_dim) * kWarpSize; }
constexpr int BlockQueries(int head_dim) { return 2 * StepPages(head_dim) * kWarpRows; }

template <int kWidth>
struct Memory {
  Bf16 queries[BlockQueries(kWidth)][kWidth];  // These two are GroupedTiles.
  Bf16 stages[2][2][StepPages(kWidth) * kPageSize][kWidth];
  SharedPrefix cohort;
  int rows[kCohortRows];
  int positions[kCohortRows];
};

// Fills in the cohort that has page `number`.
template <int kWidth>
__device__ __forceinline__ void FindCohort(const AttentionRows& rows, const SharedPrefix* prefixes, int number,
                                           Memory<kWidth>& memory) {
  __syncthreads();
  for (int row = threadIdx.x; row < rows.decode_rows; row += BlockThreads(kWidth)) {
    const SharedPrefix prefix = SharedPrefix::Read(prefixes + row);
    const int position = ReadIndex(rows.positions + row);
    if (number < prefix.first || number >= prefix.first + prefix.pages) continue;
    if (prefix.place == prefix.first_place) memory.cohort = prefix;
    memory.rows[prefix.place - prefix.first_place] = row;
    memory.positions[prefix.place - prefix.first_place] = position;
  }
  __syncthreads();
}

// Pages [begin, end) of the cohort in `memory`. Query q of a cohort is head q % group of its row q / group.
template <int kWidth>
__device__ __forceinline__ void AttendPiece(const AttentionRows& rows, const AttentionArgs& args,
                                            const Partials& partials, int begin, int end, Memory<kWidth>& memory) {
  using Head = HeadChunks<kWidth>;
  using Grouped = GroupedTile<kWidth>;
  constexpr int kStepPages = StepPages(kWidth);
  constexpr int kQueries = BlockQueries(kWidth);
  constexpr int kGroupQueries = 4 * kWarpRows;
  const int warp = __shfl_sync(kAllLanes, threadIdx.x / kWarpSize, 0);
  const int group = args.heads / args.kv_heads;
  const int kv_head = blockIdx.x % args.kv_heads;
  const int first_query = blockIdx.x / args.kv_heads * kQueries;
  const int count = __shfl_sync(kAllLanes, min(memory.cohort.rows * group - first_query, kQueries), 0);
  if (count <= 0) return;

  const int32_t* page_ids = rows.PagesOf(memory.cohort.sequence) + warp / 2;
  const auto id_of = [&](int page) { return page < end ? ReadIndex(page_ids + page) : 0; };
  const auto tile_of = [&](unsigned page, int kind) {
    return Grouped{SharedAddress(memory.stages[page / kStepPages % 2][kind])};
  };
  const auto own_page = [&](int page) { return tile_of(page, warp % 2).From(warp / 2 * kPageSize); };
  const auto fetch = [&](int page, int id) {
    if (page < end) CopyPageAsync(own_page(page), args.cache, PageStart(args, id, kv_head, warp % 2), kPageSize);
    CommitCopies();
  };
  const int first_id = id_of(begin);
  int id = id_of(begin + kStepPages);
  if (AppendsAhead(rows)) WaitForInputs();
  fetch(begin, first_id);
  WaitForInputs();

  const Grouped queries = {SharedAddress(memory.queries)};
  const int prepared = count > kGroupQueries ? kQueries : kGroupQueries;
#pragma unroll 2
  for (int query = threadIdx.x / Head::kLanes; query < prepared; query += BlockThreads(kWidth) / Head::kLanes) {
    const int index = first_query + min(query, count - 1);
    const Head head = PrepareHead<kWidth>(args, memory.rows[index / group], kv_head * group + index % group,
                                          memory.positions[index / group]);
    StoreShared(queries.At(query, Head::ChunkOf(0)), head.halves[0]);
    StoreShared(queries.At(query, Head::ChunkOf(1)), head.halves[1]);
  }

  RunningOutput<kWidth> output;
  const int first_own = warp / 4 * kGroupQueries;
#pragma unroll 1
  for (int page = begin; page < end; page += kStepPages) {
    WaitForCopies<0>();
    if (IsFp8(args.cache)) ExpandPage(own_page(page));
    FenceAsyncProxy();
    __syncthreads();
    fetch(page + kStepPages, id);
    id = id_of(page + 2 * kStepPages);
    if (first_own >= count) continue;
    float scores[2 * kStepPages][4];
    uint32_t weights[kStepPages][4];
    StartScores(queries.From(first_own), tile_of(page, 0), Flat(scores));
    WaitForProducts<0>();
    Pin(Flat(scores));
    output.Weigh(scores, {RowMax(scores, 0), RowMax(scores, 1)}, args.scale * kLog2E);
    PackLeft(Flat(scores), weights);
    StartValues(weights, tile_of(page, 1), Flat(output.values));
    WaitForProducts<0>();
    Pin(Flat(output.values));
  }

  output.SumLanes();
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int query = warp * kWarpRows + threadIdx.x % kWarpSize / 4 + 8 * half;
    if (query >= count) continue;
    const int index = first_query + query;
    const int head = (memory.cohort.first_place + index / group) * args.heads + kv_head * group + index % group;
    output.Store(half, partials.Values(head, blockIdx.y));
    if (threadIdx.x % 4 == 0) *partials.MaxAndSum(head, blockIdx.y) = {output.max[half], output.sum[half]};
  }
}

template <int kWidth>
__global__ void __launch_bounds__(BlockThreads(kWidth), ResidentBlocks(kWidth))
    SharedPrefixKernel(const __grid_constant__ AttentionRows rows, const __grid_constant__ AttentionArgs args,
                       const __grid_constant__ SharedPieces pieces) {
  extern __shared__ __align__(1024) char shared_prefix_memory[];
  auto& memory = *reinterpret_cast<Memory<kWidth>*>(shared_prefix_memory);
  LaunchDependents();
  const int total = __shfl_sync(kAllLanes, ReadIndex(&pieces.prefixes[0].total), 0);
  const int range = pieces.RangePages(total);
  const int end = min((static_cast<int>(blockIdx.y) + 1) * range, total);
#pragma unroll 1
  for (int number = blockIdx.y * range; number < end;) {
    FindCohort(rows, pieces.prefixes.data(), number, memory);
    const int first = __shfl_sync(kAllLanes, memory.cohort.first, 0);
    const int stop = __shfl_sync(kAllLanes, min(first + memory.cohort.pages, end), 0);
    AttendPiece(rows, args, pieces.partials, number - first, stop - first, memory);
    number = stop;
  }
  // One block's wait is enough to keep the kernels in order. Other idle blocks make room for the decode kernel.
  if (blockIdx.x == 0 && blockIdx.y == 0) WaitForInputs();
}

}  // namespace

SharedPieces AttendSharedPrefixes(Context& context, Scratch& scratch, const AttentionBatch& batch,
                                  const AttentionArgs& args) {
  if (!SharesPrefixes(context, batch) || args.window > 0) return {};
  const int units = args.kv_heads * CeilDiv(kCohortRows * args.heads / args.kv_heads, BlockQueries(args.head_dim));
  const int ranges = std::clamp(ResidentBlocks(args.head_dim) * context.multiprocessors() / units, 1, kMostRanges);
  const SharedPieces pieces = {
      {reinterpret_cast<const SharedPrefix*>(batch.shared_prefixes), static_cast<size_t>(batch.decode_rows)},
      ranges,
      Partials::WithSteps(scratch, int64_t{batch.decode_rows + ranges * kCohortRows} * args.heads, 1,
                          kCohortRows * args.heads, args.head_dim)};
  ForHeadWidth(args.head_dim, [&](auto width) {
    Launch(context, "attend_shared_prefixes", SharedPrefixKernel<width()>,
           {{Blocks(units), Blocks(ranges)}, BlockThreads(width()), sizeof(Memory<width()>)}, AttentionRows(batch),
           args, pieces);
  });
  return pieces;
}

}  // namespace moiety::cuda::MOIETY_TIER
