// Grouped-query attention for prefill, with wgmma.
//
// Blocks are persistent, one on each multiprocessor. A block repeatedly takes a tile of 128 queries of one KV head, by
// incrementing a global counter. It goes through the tile's pages 8 at a step, from the last backwards, so that usually
// only the first and last steps need a mask.
//
// One warpgroup loads queries and pages into shared memory, and runs ahead into the next tile. Two others each attend
// for 64 of the queries. As in FlashAttention 3, each of them computes a step's softmax while the tensor cores multiply
// the previous step's weights by their values, and the two take turns to start their products.
//
// With heads of 256 the outputs take half of the registers. So the queries stay in shared memory, and a step is 4
// pages.
#include "kernels/cuda/common/attention/heads.cuh"
#include "kernels/cuda/common/attention/warpgroup.cuh"
#include "kernels/cuda/common/attention/work.cuh"
#include "kernels/cuda/sm90/tensor_map.h"

namespace moiety::cuda::sm90 {
namespace {

constexpr int kAttendingWarps = 8;
constexpr int kThreads = kAttendingWarps * kWarpSize + kWarpgroupSize;
constexpr int kQueries = kAttendingWarps * kWarpRows;

// The numbers of named barriers. The last two each stand for a pair, one for each attending warpgroup.
constexpr int kLoaderBarrier = 1;
constexpr int kTurnBarrier = 2;
constexpr int kClearBarrier = 4;

struct Work {
  QueryTile tile;  // A tile with no queries tells the attending warps that there is no more work.
  int kv_head;

  __device__ int end() const { return tile.Position(kQueries) + 1; }
  __device__ int FirstPage(int window) const { return WindowStart(tile.Position(0), window) / kPageSize; }
  __device__ int LastPage() const { return (end() - 1) / kPageSize; }
};

// A ring buffer in shared memory. Each stage holds one step's keys, or its values.
template <int kWidth>
struct PageRing {
  static constexpr bool kWide = kWidth > 128;
  static constexpr int kStepPages = kWide ? 4 : 8;
  static constexpr int kStages = kWide ? 2 : 3;
  static constexpr int kPageBytes = kPageSize * kWidth * sizeof(Bf16);
  static constexpr int kStageBytes = kStepPages * kPageBytes;
  char stages[kStages][kStageBytes];

  __device__ GroupedTile<kWidth> Stage(int stage) const { return {SharedAddress(stages[stage])}; }
};

// The two barriers by which the loading warps and the attending warps pass a piece of shared memory back and forth.
struct Handover {
  Barrier full;
  Barrier empty;

  // Each attending warp calls this when it has finished with the memory.
  __device__ void Release() {
    if (threadIdx.x % kWarpSize == 0) empty.Arrive();
  }
};

template <int kWidth>
struct Memory {
  PageRing<kWidth> keys;
  PageRing<kWidth> values;
  Bf16 queries[kQueries][kWidth];  // A Tile or, if wide, a GroupedTile.
  Handover key_stages[PageRing<kWidth>::kStages];
  Handover value_stages[PageRing<kWidth>::kStages];
  Handover work_and_queries;
  Work work;
};

template <int kWidth>
struct RingPosition {
  int stage = 0;
  uint32_t parity = 0;

  __device__ void Advance() {
    if (++stage == PageRing<kWidth>::kStages) stage = 0, parity ^= 1;
  }
};

struct Queue {
  int items;  // Query tiles times KV heads. Some tiles are empty.
  int32_t* counter;
};

// Takes the block's next tile from the queue. A span's later tiles have more pages to read, so they go first. Each
// block ends by drawing one number past the last item, and the last block to do so wraps the counter back to zero.
__device__ Work DrawWork(const AttentionRows& rows, const AttentionArgs& args, const Queue& queue) {
  while (true) {
    const int drawn = atomicInc(reinterpret_cast<unsigned*>(queue.counter), queue.items + gridDim.x - 1);
    if (drawn >= queue.items) return {};
    const int index = (queue.items - 1 - drawn) / args.kv_heads;
    const QueryTile tile = FindSpanTile(rows, args.heads / args.kv_heads, kQueries, index);
    if (tile.count > 0) return {tile, drawn % args.kv_heads};
  }
}

template <int kWidth>
__device__ __forceinline__ void LoadQueries(const AttentionArgs& args, const Work& work, Memory<kWidth>& memory) {
  const std::conditional_t<PageRing<kWidth>::kWide, GroupedTile<kWidth>, Tile<kWidth>> queries = {
      SharedAddress(memory.queries)};
  const int chunk = threadIdx.x % queries.kRowChunks;
#pragma unroll 1
  for (int query = threadIdx.x / queries.kRowChunks; query < kQueries; query += kWarpgroupSize / queries.kRowChunks) {
    const Bf16* head = HeadOf(args, work.tile.Row(query), work.kv_head * work.tile.heads + work.tile.Head(query));
    CopyAsync16(queries.At(query, chunk), head + chunk * kChunk);
  }
  memory.work_and_queries.full.ArriveAfterCopies();
}

// One warp calls this for the keys and another for the values. Each of its first lanes copies one page of every step.
template <int kWidth>
__device__ __forceinline__ void LoadPages(const CUtensorMap& cache, const AttentionRows& rows,
                                          const AttentionArgs& args, const Work& work, bool values,
                                          Memory<kWidth>& memory, RingPosition<kWidth>& at) {
  using Ring = PageRing<kWidth>;
  constexpr int kStepPages = Ring::kStepPages;
  constexpr int kPageGroups = kPageSize / kGroupRows;
  const int lane = threadIdx.x % kWarpSize;
  const int32_t* page_ids = rows.PagesOf(rows.sequences[work.tile.span.first_row]);
  const int first_page = work.FirstPage(args.window);
  const uint32_t stages = SharedAddress(values ? &memory.values : &memory.keys) + lane * Ring::kPageBytes;
#pragma unroll 1
  for (int page = work.LastPage() + 1 - kStepPages; page + kStepPages > first_page; page -= kStepPages, at.Advance()) {
    // A page before the window, or before the sequence's start, gets a coordinate outside the cache, which TMA copies
    // as zeros.
    int group = -kPageGroups;
    if (lane < kStepPages && page + lane >= first_page) {
      group = ((page_ids[page + lane] * args.kv_heads + work.kv_head) * 2 + values) * kPageGroups;
    }
    Handover& stage = (values ? memory.value_stages : memory.key_stages)[at.stage];
    stage.empty.Wait(at.parity ^ 1);
    if (lane == 0) stage.full.ArriveExpecting(Ring::kStageBytes);
    __syncwarp();
    if (lane < kStepPages) CopyTensor(stages + at.stage * Ring::kStageBytes, cache, {0, 0, 0, group}, stage.full);
  }
}

// Takes the place of LoadPages for an FP8 cache. Two warps share each step's keys, and two its values.
template <int kWidth>
__device__ __forceinline__ void LoadFp8Pages(const AttentionRows& rows, const AttentionArgs& args, const Work& work,
                                             Memory<kWidth>& memory, RingPosition<kWidth>& at) {
  constexpr int kStepPages = PageRing<kWidth>::kStepPages;
  const int lane = threadIdx.x % kWarpSize;
  const bool values = threadIdx.x / kWarpSize % 2 == 1;
  const int first_own = threadIdx.x / kWarpSize / 2;
  const int32_t* page_ids = rows.PagesOf(rows.sequences[work.tile.span.first_row]);
  const int first_page = work.FirstPage(args.window);
  const int end = work.end();
#pragma unroll 1
  for (int page = work.LastPage() + 1 - kStepPages; page + kStepPages > first_page; page -= kStepPages, at.Advance()) {
    const int id = lane < kStepPages && page + lane >= first_page ? page_ids[page + lane] : 0;
    const GroupedTile<kWidth> tile = (values ? memory.values : memory.keys).Stage(at.stage);
    Handover& stage = (values ? memory.value_stages : memory.key_stages)[at.stage];
    stage.empty.Wait(at.parity ^ 1);
#pragma unroll 1
    for (int i = first_own; i < kStepPages; i += 2) {
      CopyCodesAsync(tile.From(i * kPageSize), args.cache,
                     PageStart(args, __shfl_sync(kAllLanes, id, i), work.kv_head, values),
                     page + i >= first_page ? end - (page + i) * kPageSize : 0);
    }
    CommitCopies();
    WaitForCopies<0>();
#pragma unroll 1
    for (int i = first_own; i < kStepPages; i += 2) ExpandPage(tile.From(i * kPageSize));
    FenceAsyncProxy();
    __syncwarp();
    if (lane == 0) stage.full.Arrive();
  }
}

template <int kWidth>
__device__ __forceinline__ void Load(const CUtensorMap& cache, const AttentionRows& rows, const AttentionArgs& args,
                                     const Queue& queue, Memory<kWidth>& memory) {
  const int warp = threadIdx.x / kWarpSize;
  RingPosition<kWidth> at;
  for (uint32_t parity = 1;; parity ^= 1) {
    // The last warp has no pages to load, so it draws the next tile while the others still load this one.
    const bool draws = threadIdx.x == kWarpgroupSize - 1;
    Work work;
    if (draws) work = DrawWork(rows, args, queue);
    __syncwarp();
    SyncWarpgroup<kLoaderBarrier>();
    memory.work_and_queries.empty.Wait(parity);
    if (draws) {
      memory.work = work;
      memory.work_and_queries.full.Arrive();
    }
    __syncwarp();
    SyncWarpgroup<kLoaderBarrier>();
    work = memory.work;
    if (work.tile.count <= 0) return memory.work_and_queries.full.Arrive();
    LoadQueries(args, work, memory);
    if (IsFp8(args.cache)) {
      LoadFp8Pages(rows, args, work, memory, at);
    } else if (warp < 2) {
      LoadPages(cache, rows, args, work, warp == 1, memory, at);
    }
  }
}

// One of the two warpgroups that attend.
template <int kWidth>
class Attender {
 public:
  __device__ Attender(const AttentionArgs& args, Memory<kWidth>& memory, bool second)
      : args_(args), memory_(memory), second_(second), scale_(args.scale * kLog2E) {}

  __device__ __forceinline__ void Run() {
    if (second_) EndTurn();
    for (uint32_t parity = 0;; parity ^= 1) {
      memory_.work_and_queries.full.WaitUnbounded(parity);
      const Work work = memory_.work;
      if (__all_sync(kAllLanes, work.tile.count <= 0)) break;
      Queries queries;
      if constexpr (Ring::kWide) {
        FenceAsyncProxy();
      } else {
        const Tile<kWidth> own = Tile<kWidth>{SharedAddress(memory_.queries)}.From(FirstQuery());
#pragma unroll
        for (int step = 0; step < kWidth / 16; ++step) own.LoadLeft(step, queries[step]);
        __syncwarp();
        memory_.work_and_queries.Release();
      }
      Attend(work, queries);
    }
    if (!second_) AwaitTurn();  // Consumes the second warpgroup's last signal, to leave the barrier balanced.
  }

 private:
  using Ring = PageRing<kWidth>;
  static constexpr int kStepPages = Ring::kStepPages;
  static constexpr int kStepTokens = kStepPages * kPageSize;
  using Queries = uint32_t[kWidth / 16][4];  // Unused if wide.
  using Scores = float[2 * kStepPages][4];
  using Weights = uint32_t[kStepPages][4];
  using Output = RunningOutput<kWidth>;

  __device__ static int FirstQuery() { return (threadIdx.x - kWarpgroupSize) / kWarpSize * kWarpRows; }
  __device__ static int OwnQuery(int half) { return FirstQuery() + threadIdx.x % kWarpSize / 4 + 8 * half; }

  __device__ void AwaitTurn() const { second_ ? AwaitWarpgroup<kTurnBarrier + 1>() : AwaitWarpgroup<kTurnBarrier>(); }
  __device__ void EndTurn() const { second_ ? SignalWarpgroup<kTurnBarrier>() : SignalWarpgroup<kTurnBarrier + 1>(); }

  __device__ __forceinline__ void Attend(const Work& work, const Queries& queries) {
    const int steps = __shfl_sync(kAllLanes, (work.LastPage() - work.FirstPage(args_.window)) / kStepPages + 1, 0);
    int position = (work.LastPage() + 1 - kStepPages) * kPageSize;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      visible_.last[half] = work.tile.Position(OwnQuery(half));
      visible_.first[half] = WindowStart(visible_.last[half], args_.window);
    }
    Scores scores;
    Weights weights;
    Output output;

    memory_.key_stages[at_.stage].full.WaitUnbounded(at_.parity);
    AwaitTurn();
    StartScores(queries, scores);
    EndTurn();
    FinishScores<0>(position, scores, output);
    PackLeft(Flat(scores), weights);
    memory_.value_stages[at_.stage].full.WaitUnbounded(at_.parity);
    if (work.end() % kPageSize != 0) ClearValuesFrom(work.end() - position);

#pragma unroll 1
    for (int step = 1; step < steps; ++step) {
      const int previous = at_.stage;
      at_.Advance();
      position -= kStepTokens;
      memory_.key_stages[at_.stage].full.WaitUnbounded(at_.parity);
      AwaitTurn();
      StartScores(queries, scores);
      StartValues(weights, memory_.values.Stage(previous), Flat(output.values));
      EndTurn();
      const float2 decay = FinishScores<1>(position, scores, output);
      // Left alone, the compiler would move the wait for the values' product above the softmax, and lose their overlap.
      // This wait for the next step's values comes between the two and appears to depend on the softmax's sums, which
      // prevents that. The sums are never negative, so the parity is unchanged.
      memory_.value_stages[at_.stage].full.WaitUnbounded(at_.parity ^ (output.sum[0] + output.sum[1] < 0));
      FinishValues(previous, output);
      PackLeft(Flat(scores), weights);
      output.Rescale(decay);
    }

    if (Ring::kWide) memory_.work_and_queries.Release();
    StartValues(weights, memory_.values.Stage(at_.stage), Flat(output.values));
    FinishValues(at_.stage, output);
    at_.Advance();
    WriteOutput(work, output);
  }

  __device__ __forceinline__ void StartScores(const Queries& queries, Scores& scores) {
    if constexpr (Ring::kWide) {
      const GroupedTile<kWidth> all = {SharedAddress(memory_.queries)};
      sm90::StartScores(all.From(second_ ? kQueries / 2 : 0), memory_.keys.Stage(at_.stage), Flat(scores));
    } else {
      sm90::StartScores(queries, memory_.keys.Stage(at_.stage), Flat(scores));
    }
  }

  // Waits for the scores of the step that starts at `position`, leaving kLater later products running, and turns them
  // into softmax weights. Returns the factors for Output::Rescale.
  template <int kLater>
  __device__ __forceinline__ float2 FinishScores(int position, Scores& scores, Output& output) {
    WaitForWgmma<kLater>();
    Pin(Flat(scores));
    memory_.key_stages[at_.stage].Release();
    if (__any_sync(kAllLanes, position < visible_.first[1] || position + kStepTokens - 1 > visible_.last[0])) {
      Mask(scores, position, visible_);
    }
    const float2 decay = output.Exponentiate(scores, {RowMax(scores, 0), RowMax(scores, 1)}, scale_);
    Pin(Flat(scores));
    return decay;
  }

  __device__ __forceinline__ void FinishValues(int stage, Output& output) {
    WaitForWgmma<0>();
    Pin(Flat(output.values));
    memory_.value_stages[stage].Release();
  }

  // The rest of a sequence's last page may hold NaN, which a weight of zero would not cancel. Both warpgroups write
  // the same zeros, so neither has to wait for the other.
  __device__ __forceinline__ void ClearValuesFrom(int first_token) {
    const GroupedTile<kWidth> stage = memory_.values.Stage(at_.stage);
    constexpr int kRowChunks = kWidth / kChunk;
    for (int i = first_token * kRowChunks + threadIdx.x % kWarpgroupSize; i < kStepTokens * kRowChunks;
         i += kWarpgroupSize) {
      StoreShared(stage.At(i / kRowChunks, i % kRowChunks), uint4{});
    }
    FenceAsyncProxy();
    second_ ? SyncWarpgroup<kClearBarrier + 1>() : SyncWarpgroup<kClearBarrier>();
  }

  __device__ __forceinline__ void WriteOutput(const Work& work, Output& output) {
    output.SumLanes();
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      if (const int query = OwnQuery(half); query < work.tile.count) {
        const int head = work.kv_head * work.tile.heads + work.tile.Head(query);
        output.Finish(half, SinkOf(args_.sinks, head),
                      static_cast<Bf16*>(args_.out.data) + work.tile.Row(query) * args_.out.stride + head * kWidth);
      }
    }
  }

  const AttentionArgs& args_;
  Memory<kWidth>& memory_;
  bool second_;
  float scale_;
  RingPosition<kWidth> at_;
  Visible visible_;
};

template <int kWidth>
__global__ void __launch_bounds__(kThreads, 1)
    PrefillKernel(const __grid_constant__ CUtensorMap cache, const __grid_constant__ AttentionRows rows,
                  const __grid_constant__ AttentionArgs args, const Queue queue) {
  extern __shared__ __align__(1024) char prefill_memory[];
  auto& memory = *reinterpret_cast<Memory<kWidth>*>(prefill_memory);
  LaunchDependents();
  if (threadIdx.x == 0) {
    for (int stage = 0; stage < PageRing<kWidth>::kStages; ++stage) {
      for (Handover* handover : {&memory.key_stages[stage], &memory.value_stages[stage]}) {
        handover->full.Init(IsFp8(args.cache) ? 2 : 1);
        handover->empty.Init(kAttendingWarps);
      }
    }
    memory.work_and_queries.full.Init(kWarpgroupSize + 1);  // Each loader's copies, and the writing of `work`.
    memory.work_and_queries.empty.Init(kAttendingWarps);
    FenceAsyncProxy();
  }
  __syncthreads();
  WaitForInputs();
  const int warpgroup = __shfl_sync(kAllLanes, threadIdx.x / kWarpgroupSize, 0);
  if (warpgroup == 0) {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 40;");
    Load(cache, rows, args, queue, memory);
  } else {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 232;");
    Attender<kWidth>(args, memory, warpgroup == 2).Run();
  }
}

template <int kWidth>
void LaunchPrefill(Context& context, const AttentionRows& rows, const AttentionArgs& args) {
  // Axes: a panel's columns, a group's rows, panels, groups. One box is a head's keys in one page, or its values.
  const auto groups = static_cast<cuuint64_t>(args.cache.rows * args.cache.cols / (kGroupRows * kWidth));
  const cuuint64_t sizes[] = {kTileInputs, kGroupRows, kWidth / kTileInputs, groups};
  const cuuint64_t strides[] = {kWidth * sizeof(Bf16), kTileRowBytes, GroupedTile<kWidth>::kGroupBytes};
  const cuuint32_t box[] = {kTileInputs, kGroupRows, kWidth / kTileInputs, kPageSize / kGroupRows};
  CUtensorMap cache = {};
  if (!IsFp8(args.cache) && !EncodeTensorMap(context, {args.cache.data, false, sizes, strides, box}, cache)) return;
  const auto items = static_cast<int>(CountSpanTiles(rows, args.heads / args.kv_heads, kQueries) * args.kv_heads);
  Launch(context, "attend_spans", PrefillKernel<kWidth>,
         {Blocks(std::min(items, context.multiprocessors())), kThreads, sizeof(Memory<kWidth>)}, cache, rows, args,
         {items, context.counters()});
}

}  // namespace

void AttendSpans(Context& context, const AttentionRows& rows, const AttentionArgs& args) {
  if (rows.span_count > 0)
    ForHeadWidth(args.head_dim, [&](auto width) { LaunchPrefill<width()>(context, rows, args); });
}

}  // namespace moiety::cuda::sm90
