// Grouped-query attention for decode rows, with heads of 64, 128 or 256. One kernel prepares Q, K and V, appends K and
// V to the cache, and attends. For a single row, Hopper usually has the kernel of sm90/decode_few.cu instead.
//
// A block takes one "unit" (up to 8 or up to 16 query heads that share a KV head, in one row) and one split of that
// row's pages; see decode_splits.cuh. Each of its warps takes one stream of the split. The last of a unit's blocks to
// finish merges the results of all, and those over the row's shared prefix if it has one (see shared_prefix.cuh).
//
// A block starts to load its first pages while earlier kernels are still running. AttentionBatch has the rule that
// makes this safe.
#include "kernels/cuda/common/attention/decode_heads.cuh"
#include "kernels/cuda/common/attention/decode_splits.cuh"
#include "kernels/cuda/common/attention/heads.cuh"
#include "kernels/cuda/common/cache_hints.cuh"

namespace moiety::cuda::MOIETY_TIER {
namespace {

constexpr int kFewestSplitPages = 2 * kStreams;
constexpr int kLongSplitPages = 64;
constexpr int kLongStreamPages = 12;
constexpr int kFewestStreams = 3;  // They prepare 8 heads of 128, a key and a value in one pass.
constexpr int kMostLaunchRows = 1024;

struct Plan {
  Splitting splitting;
  int stages;         // How many pages a warp has in flight: 1 to 3.
  int stream_bytes;   // A warp's shared memory, for its pages and then for its outputs.
  Partials partials;  // Of the splits.
  int32_t* counters;  // For each row and unit, how many splits have finished.
  SharedPieces shared;
};

// What differs between the two sizes of block. With up to 16 heads it has kStreams warps. Only this size serves
// --deterministic.
template <int kWidth, int kHeads>
struct BlockShape {
  static constexpr bool kMayBeDeterministic = true;
  static constexpr int kMostStreams = kStreams;
  static constexpr int kResidentBlocks = kWidth == 64 ? 4 : kWidth == 128 ? 3 : 1;  // Per multiprocessor.
  static constexpr int kMergeUnroll = kStreams;
  static constexpr int kResultsInFlight = 10;  // While splits are merged: as many as the registers hold.
  static constexpr int kStages = 0;            // The Plan gives them.

  __device__ static int Streams() { return kStreams; }
};

// With up to 8 heads a warp needs half the registers, so there are more warps, and the launch chooses how many.
template <int kWidth>
struct BlockShape<kWidth, kFewHeads> {
  static constexpr bool kMayBeDeterministic = false;
  static constexpr int kMostStreams = kWidth == 256 ? 6 : 12;
  static constexpr int kResidentBlocks = 2;  // Of kMostStreams.
  static constexpr int kMergeUnroll = 3;
  static constexpr int kResultsInFlight = 5;
  static constexpr int kStages = kWidth == 64 ? 2 : 1;  // So many warps need only 8 KB each in flight.

  __device__ static int Streams() { return Warps(); }
};

// The block's shared memory starts with this. Then comes each stream's.
template <int kWidth, int kHeads>
struct alignas(128) Shared {
  static constexpr int kPageBytes = 2 * kPageSize * kWidth * sizeof(Bf16);
  static constexpr int kOutputStride = kWidth + 8;  // A head's outputs are followed by their maximum and sum.

  Bf16 queries[kHeads][kWidth];
  Bf16 newest[2][kWidth];  // The row's own key and value.
  float sinks[kHeads];
  int first_piece;  // The index of the row's first result over its shared prefix, and how many it has.
  int pieces;
  bool joins;  // Whether this block is the one that merges the splits.

  __device__ char* Stream(const Plan& plan, int stream) {
    return reinterpret_cast<char*>(this + 1) + stream * plan.stream_bytes;
  }
  __device__ float* Output(const Plan& plan, int stream, int head) {
    return reinterpret_cast<float*>(Stream(plan, stream)) + head * kOutputStride;
  }
  __device__ float2* MaxAndSum(const Plan& plan, int stream, int head) {
    return reinterpret_cast<float2*>(Output(plan, stream, head) + kWidth);
  }
};

// The pages of one warp's stream, in order. They go on past the row's last.
template <bool kMayBeDeterministic>
class StreamPages {
 public:
  __device__ StreamPages(const Splitting& splitting, const Split& split) {
    const int warp = Warp();
    if (kMayBeDeterministic && splitting.fewest_pages == 0) {
      first_ = (split.first_page / kFixedSegmentPages + split.number) * kFixedSegmentPages + warp;
      step_ = kStreams;
      run_step_ = kFixedSplits * kFixedSegmentPages;
      skipped_ = max(split.first_page - first_ + kStreams - 1, 0) / kStreams;
    } else {
      first_ = split.first_page + split.number * Warps() + warp;
      step_ = split.count * Warps();
      run_step_ = kRun * step_;
    }
  }

  __device__ int operator[](unsigned index) const {
    if (!kMayBeDeterministic) return first_ + index * step_;
    return first_ + (index + skipped_) / kRun * run_step_ + (index + skipped_) % kRun * step_;
  }

 private:
  static constexpr int kRun = kFixedSegmentPages / kStreams;  // A stream's pages in one deterministic segment.

  int first_;
  int step_;
  int run_step_;
  unsigned skipped_ = 0;  // Pages of the first segment that lie before the window.
};

// Fills shared.queries and shared.newest, and calls WaitForInputs(). Of all the blocks for this row and KV head, one
// also appends the key and value to the cache, in `page`.
template <int kWidth, int kHeads>
__device__ __forceinline__ void PrepareHeads(const AttentionArgs& args, const Unit<kHeads>& unit, const Split& split,
                                             int page, Shared<kWidth, kHeads>& shared) {
  using Head = HeadChunks<kWidth>;
  const Tile<kWidth> queries = {SharedAddress(shared.queries)};
  for (int i = unit.heads * queries.kRowChunks + threadIdx.x; i < kHeads * queries.kRowChunks; i += blockDim.x) {
    StoreShared(queries.address + i * 16, uint4{});
  }
#pragma unroll 1
  for (int first = threadIdx.x / kWarpSize * (kWarpSize / Head::kLanes); first < unit.heads + 2;
       first += blockDim.x / Head::kLanes) {
    const int index = first + threadIdx.x % kWarpSize / Head::kLanes;
    const int kind = index - unit.heads;  // 0 for the key, 1 for the value.
    const int64_t entry = PageStart(args, page, unit.kv_head, kind > 0) + split.position % kPageSize * kWidth;
    const Head head = PrepareHead<kWidth, /*kWaits=*/true>(args, split.row, unit.HeadAt(args, index), split.position);
    if (kind < 0) {
      StoreShared(queries.At(index, Head::ChunkOf(0)), head.halves[0]);
      StoreShared(queries.At(index, Head::ChunkOf(1)), head.halves[1]);
    } else if (kind < 2) {
      head.Store(shared.newest[kind]);
      if (unit.leads && split.number == 0) head.Append(args.cache, entry);
    }
  }
}

// Writes the row's own key and value into the shared-memory copy of its last page, since the block that appends them to
// the cache may not have done so yet.
template <int kWidth, int kHeads>
__device__ __forceinline__ void InsertNewest(const Shared<kWidth, kHeads>& shared, Tile<kWidth> page, int position) {
  const int chunk = threadIdx.x % page.kRowChunks;
  for (int kind = threadIdx.x % kWarpSize / page.kRowChunks; kind < 2; kind += kWarpSize / page.kRowChunks) {
    StoreShared(page.At(kind * kPageSize + position % kPageSize, chunk),
                reinterpret_cast<const uint4*>(shared.newest[kind])[chunk]);
  }
  __syncwarp();
}

// A warp's pages on their way through its shared memory, which holds `stages` of them.
template <int kWidth, int kHeads>
class PageQueue {
 public:
  __device__ PageQueue(const AttentionArgs& args, const Plan& plan, const Split& split, int kv_head,
                       const int32_t* page_ids, char* memory)
      : args_(args),
        plan_(plan),
        split_(split),
        kv_head_(kv_head),
        page_ids_(page_ids),
        pages_(plan.splitting, split),
        first_stage_{SharedAddress(memory)} {
    ReadIds();
  }

  __device__ __forceinline__ void Start() {
#pragma unroll 1
    while (fetched_ < stages()) Fetch();
  }

  // The oldest page in flight.
  __device__ int page() const { return pages_[fetched_ - stages()]; }

  // Returns that page's keys and values, once they have arrived.
  __device__ __forceinline__ Tile<kWidth> Await() const {
    if (stages() == 1) WaitForCopies<0>();
    if (stages() == 2) WaitForCopies<1>();
    if (stages() == 3) WaitForCopies<2>();
    __syncwarp();
#pragma unroll 1
    for (int kind = 0; kind < 2 && IsFp8(args_.cache); ++kind) ExpandPage(tile().From(kind * kPageSize));
    return tile();
  }

  // Starts to copy the next page, in place of the oldest.
  __device__ __forceinline__ void Fetch() {
    if (const int page = pages_[fetched_]; page <= split_.last_page()) {
      const int64_t keys = PageStart(args_, __shfl_sync(kAllLanes, ids_, fetched_), kv_head_, false);
      const int tokens = split_.position - page * kPageSize;
      if (tokens >= kPageSize && !IsFp8(args_.cache)) {
        CopyWholePage(static_cast<const Bf16*>(args_.cache.data) + keys);
      } else {
#pragma unroll 1
        for (int kind = 0; kind < 2; ++kind)
          CopyPageAsync(tile().From(kind * kPageSize), args_.cache, keys + kind * kPageSize * kWidth, tokens);
      }
    }
    CommitCopies();
    if (++fetched_ % kWarpSize == 0) ReadIds();
    if (++stage_ == stages() || stages() == 1) stage_ = 0;
  }

 private:
  using Block = BlockShape<kWidth, kHeads>;

  __device__ int stages() const { return Block::kStages == 0 ? plan_.stages : Block::kStages; }
  __device__ Tile<kWidth> tile() const { return first_stage_.From(stage_ * 2 * kPageSize); }

  __device__ __forceinline__ void ReadIds() {
    const int page = pages_[fetched_ + threadIdx.x % kWarpSize];
    if (page <= split_.last_page()) ids_ = ReadIndex(page_ids_ + page);
  }

  // The usual case, which needs little more than an instruction for each copy.
  __device__ __forceinline__ void CopyWholePage(const Bf16* page) const {
    constexpr int kRowChunks = Tile<kWidth>::kRowChunks;
    constexpr int kRowsAtOnce = kWarpSize / kRowChunks;
    const unsigned lane = threadIdx.x % kWarpSize;
    const uint32_t first = tile().At(lane / kRowChunks, lane % kRowChunks);
#pragma unroll
    for (int row = 0; row < 2 * kPageSize; row += kRowsAtOnce)
      CopyOnce<kHopper>((first ^ row % 8 * 16) + row * Tile<kWidth>::kRowBytes, page + lane * kChunk + row * kWidth);
  }

  const AttentionArgs& args_;
  const Plan& plan_;
  const Split& split_;
  int kv_head_;
  const int32_t* page_ids_;
  StreamPages<Block::kMayBeDeterministic> pages_;
  Tile<kWidth> first_stage_;
  int fetched_ = 0;
  int stage_ = 0;
  int ids_ = 0;  // The page table's entries for 32 of the pages, one in each lane.
};

// Notes what the block will need to finish its heads.
template <int kWidth, int kHeads>
__device__ __forceinline__ void ReadSinksAndPieces(const AttentionArgs& args, const SharedPieces& pieces,
                                                   const Unit<kHeads>& unit, int row, Shared<kWidth, kHeads>& shared) {
  if (threadIdx.x < unit.heads) shared.sinks[threadIdx.x] = SinkOf(args.sinks, unit.first_head + threadIdx.x);
  if (threadIdx.x == blockDim.x - 1) {
    const SharedPrefix prefix =
        row < static_cast<int>(pieces.prefixes.size()) ? SharedPrefix::Read(&pieces.prefixes[row]) : SharedPrefix();
    shared.pieces = 0;
    if (prefix.pages > 0) {
      const int range = pieces.RangePages(prefix.total);
      shared.first_piece = prefix.place + prefix.first / range * kCohortRows;
      shared.pieces = (prefix.first + prefix.pages - 1) / range - prefix.first / range + 1;
    }
  }
  __syncwarp();
}

// Attends over this warp's pages, and leaves its partial result in shared memory.
template <int kWidth, int kHeads>
__device__ __forceinline__ void RunStream(const AttentionArgs& args, const Plan& plan, const Unit<kHeads>& unit,
                                          const Split& split, const int32_t* page_ids, Shared<kWidth, kHeads>& shared) {
  const int warp = Warp();
  const int last_id = ReadIndex(page_ids + split.last_page());
  PageQueue<kWidth, kHeads> queue(args, plan, split, unit.kv_head, page_ids, shared.Stream(plan, warp));
  queue.Start();
  ReadSinksAndPieces(args, plan.shared, unit, split.row, shared);
  PrepareHeads(args, unit, split, last_id, shared);
  __syncthreads();
  DecodeHeads<kWidth, kHeads> heads(Tile<kWidth>{SharedAddress(shared.queries)});
  const int first_position = WindowStart(split.position, args.window);
#pragma unroll 1
  for (int page = queue.page(); page <= split.last_page(); page = queue.page()) {
    const Tile<kWidth> tile = queue.Await();
    if (page == split.last_page()) InsertNewest(shared, tile, split.position);
    heads.Attend(tile, first_position - page * kPageSize, split.position - page * kPageSize,
                 __fmul_rn(args.scale, kLog2E));
    __syncwarp();
    queue.Fetch();
  }
  heads.Store(shared.Output(plan, warp, 0), shared.kOutputStride, unit.heads);
}

// A split's place in the order of merging. Deterministic ones go by their segments' numbers modulo kFixedSplits, which
// do not change as a sliding window moves.
__device__ __forceinline__ int PlaceOf(const Splitting& splitting, const Split& split) {
  if (splitting.fewest_pages > 0) return split.number;
  return (split.number + max(split.first_page / kFixedSegmentPages % kFixedSplits + split.count - kFixedSplits, 0)) %
         split.count;
}

template <int kWidth, int kHeads>
__global__ void __launch_bounds__(kWarpSize* BlockShape<kWidth, kHeads>::kMostStreams,
                                  BlockShape<kWidth, kHeads>::kResidentBlocks)
    DecodeKernel(const __grid_constant__ AttentionRows rows, const __grid_constant__ AttentionArgs args,
                 const __grid_constant__ Plan plan) {
  using Block = BlockShape<kWidth, kHeads>;
  extern __shared__ __align__(128) char decode_memory[];
  auto& shared = *reinterpret_cast<Shared<kWidth, kHeads>*>(decode_memory);
  LaunchDependents();
  const Split split = SplitFinder(rows, args.window, plan.shared.prefixes, plan.splitting).Find();
  // The blocks of each row's first split call WaitForInputs(), which is enough to keep the kernels in order.
  if (split.idle()) return;
  const Unit<kHeads> unit(args, blockIdx.x);
  Bf16* out = static_cast<Bf16*>(args.out.data) + split.row * args.out.stride + unit.first_head * kWidth;
  const auto for_each_chunk = [&](const auto& visit) {
#pragma unroll 1
    for (unsigned i = threadIdx.x * kChunk; i < unit.heads * kWidth; i += blockDim.x * kChunk)
      visit(i / kWidth, i % kWidth);
  };
  if (AppendsAhead(rows) || split.sequence < 0) WaitForInputs();
  if (split.sequence < 0)
    return for_each_chunk([&](int head, int col) { PartialChunk().Finish(0, out + head * kWidth + col); });
  RunStream(args, plan, unit, split, rows.PagesOf(split.sequence), shared);
  __syncthreads();

  constexpr int kInFlight = Block::kResultsInFlight;
  const auto finish = [&](PartialChunk total, int head, int col) {
    if (shared.pieces > 0) {
      total.Add(plan.shared.partials.Joined<kInFlight>(shared.first_piece * args.heads + unit.first_head + head, col,
                                                       shared.pieces));
    }
    total.Finish(shared.sinks[head], out + head * kWidth + col);
  };
  const int first_partial = split.first * args.heads + unit.first_head;
  for_each_chunk([&](int head, int col) {
    PartialChunk total;
#pragma unroll Block::kMergeUnroll
    for (int stream = 0; stream < Block::Streams(); ++stream) {
      PartialChunk part;
      part.Load(shared.MaxAndSum(plan, stream, head), shared.Output(plan, stream, head) + col);
      total.Add(part);
    }
    if (split.count == 1) return finish(total, head, col);
    const int place = PlaceOf(plan.splitting, split);
    StoreChunk(plan.partials.Values(first_partial + head, place) + col, true, kChunk, total.values);
    if (col == 0) *plan.partials.MaxAndSum(first_partial + head, place) = {total.max, total.sum};
  });
  if (split.count == 1) return;
  __syncthreads();
  if (threadIdx.x == 0) {
    shared.joins =
        FinishesLast(plan.counters + (split.row - plan.splitting.first_row) * gridDim.x + blockIdx.x, split.count);
  }
  __syncthreads();
  if (!shared.joins) return;
  for_each_chunk([&](int head, int col) {
    finish(plan.partials.Joined<kInFlight>(first_partial + head, col, split.count), head, col);
  });
}

// How many pages a warp of a block with 16 heads has in flight. A third stage of heads of 128 leaves room for only two
// blocks. Two stages of the widest heads would not fit in the portable tier's shared memory.
int StagesOfManyHeads(int head_dim, bool two_blocks_suffice) {
  if (!kHopper) return head_dim < 256 ? 2 : 1;
  return head_dim == 64 || (head_dim == 128 && two_blocks_suffice) ? 3 : 2;
}

template <int kWidth, int kHeads>
void LaunchDecode(Context& context, const AttentionRows& rows, const AttentionArgs& args, const SharedPieces& shared,
                  int first_row, int count) {
  using Block = BlockShape<kWidth, kHeads>;
  using Memory = Shared<kWidth, kHeads>;
  const int units = Unit<kHeads>::CountFor(args);
  const int multiprocessors = context.multiprocessors();
  // The splits that keep every multiprocessor busy.
  const int filling = std::min(Block::kResidentBlocks, 2) * multiprocessors / units;
  Splitting splitting = {first_row, count, filling / count, filling / 2, kFewestSplitPages, kLongSplitPages, filling};
  int stages = StagesOfManyHeads(kWidth, count <= filling && !context.deterministic());
  int streams = kStreams;
  if constexpr (kHeads == kFewHeads) {
    // More rows get fewer warps each, so that all blocks still run at once.
    stages = Block::kStages;
    const int most =
        std::min<int>(Block::kMostStreams, (kMostSharedBytes - sizeof(Memory)) / (stages * Memory::kPageBytes));
    streams = std::clamp<int>(2 * most / CeilDiv(count * units, multiprocessors), kFewestStreams, most);
    const int room = 2 * most / streams * multiprocessors / units;
    splitting.long_pages = std::min(kLongSplitPages, kLongStreamPages * streams);
    splitting.filling = std::max(filling, count);
    splitting.spare_last = count > filling && count + splitting.spare / 2 > room;
  }
  splitting = context.deterministic() ? Splitting{first_row, count, kFixedSplits}
                                      : Bounded(splitting, MostPages(rows, args.window));
  Scratch scratch(context);
  const Plan plan = {
      .splitting = splitting,
      .stages = stages,
      .stream_bytes = std::max<int>(stages * Memory::kPageBytes, kHeads * Memory::kOutputStride * sizeof(float)),
      .partials = Partials::WithSteps(scratch, splitting.results() * args.heads, 1, args.heads, kWidth),
      .counters = context.counters(),
      .shared = shared};
  const int bytes = sizeof(Memory) + streams * plan.stream_bytes;
  Launch(context, "attend_decode_rows", DecodeKernel<kWidth, kHeads>,
         {{Blocks(units), splitting.splits()}, static_cast<unsigned>(streams * kWarpSize), bytes}, rows, args, plan);
}

}  // namespace

void AttendDecodeRows(Context& context, const AttentionBatch& batch, const AttentionRows& rows,
                      const AttentionArgs& args) {
  if (rows.decode_rows == 0) return;
  Scratch scratch(context);
  const SharedPieces shared = AttendSharedPrefixes(context, scratch, batch, args);
  if constexpr (kHopper) {
    if (shared.prefixes.empty() && AttendFewRows(context, rows, args)) return;
  }
  const bool few_heads = args.heads <= kFewHeads * args.kv_heads && !context.deterministic();
  const int most_rows = std::min(Context::kCounters / Unit<kWarpRows>::CountFor(args), kMostLaunchRows);
  for (int first_row = 0; first_row < rows.decode_rows; first_row += most_rows) {
    ForHeadWidth(args.head_dim, [&](auto width) {
      (few_heads ? LaunchDecode<width(), kFewHeads>
                 : LaunchDecode<width(), kWarpRows>)(context, rows, args, shared, first_row,
                                                     std::min(rows.decode_rows - first_row, most_rows));
    });
  }
}

}  // namespace moiety::cuda::MOIETY_TIER
