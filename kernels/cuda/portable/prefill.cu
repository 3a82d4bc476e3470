// Grouped-query attention for prefill, with mma.sync, in the manner of FlashAttention 2.
//
// A block takes a tile of queries of one KV head through their pages, a few at a step, and copies one step's pages
// while it attends over those of the step before. A warp has 32 queries, so that it uses each key and value twice for
// one read of shared memory. With heads of 256, its registers hold the outputs of only 16.
#include "kernels/cuda/common/attention/grouped_tile.cuh"
#include "kernels/cuda/common/attention/heads.cuh"
#include "kernels/cuda/common/attention/work.cuh"

namespace moiety::cuda::portable {

namespace {

constexpr int kWarps = 4;
constexpr int kThreads = kWarps * kWarpSize;

template <int kWidth>
struct Memory {
  static constexpr int kWarpTiles = kWidth > 128 ? 1 : 2;  // Of 16 queries.
  static constexpr int kStepPages = 2 * kWarpTiles;
  static constexpr int kQueries = kWarps * kWarpTiles * kWarpRows;

  Bf16 queries[kQueries][kWidth];  // These are Tiles.
  Bf16 stages[2][2][kStepPages * kPageSize][kWidth];
};

// One warp's online softmax.
template <int kWidth>
class Attender {
 public:
  __device__ Attender(const AttentionArgs& args, const QueryTile& tile, Tile<kWidth> queries)
      : args_(args), tile_(tile), queries_(queries.From(FirstQuery())) {
#pragma unroll
    for (int i = 0; i < 2 * kTiles; ++i) last_[i / 2][i % 2] = tile.Position(OwnQuery(i / 2, i % 2));
  }

  // Attends over a step's keys and values, of which the first is at `position`.
  __device__ __forceinline__ void Step(Tile<kWidth> keys, Tile<kWidth> values, int position) {
    if (FirstQuery() >= tile_.count) return;
    float scores[kTiles][2 * kStepPages][4] = {};
#pragma unroll
    for (int step = 0; step < kWidth / 16; ++step) {
      uint32_t left[kTiles][4];
#pragma unroll
      for (int t = 0; t < kTiles; ++t) queries_.From(t * kWarpRows).LoadLeft(step, left[t]);
#pragma unroll
      for (int page = 0; page < kStepPages; ++page) {
        uint32_t right[4];
        keys.From(page * kPageSize).LoadRightByOutput(step, right);
#pragma unroll
        for (int i = 0; i < 2 * kTiles; ++i) {
          Mma(scores[i / 2][2 * page + i % 2], left[i / 2], right[i % 2 * 2], right[i % 2 * 2 + 1]);
        }
      }
    }

    uint32_t weights[kTiles][kStepPages][4];
#pragma unroll
    for (int t = 0; t < kTiles; ++t) {
      const Visible visible = {{WindowStart(last_[t][0], args_.window), WindowStart(last_[t][1], args_.window)},
                               {last_[t][0], last_[t][1]}};
      if (__any_sync(kAllLanes,
                     position < visible.first[1] || position + kStepPages * kPageSize - 1 > visible.last[0])) {
        Mask(scores[t], position, visible);
      }
      outputs_[t].Weigh(scores[t], {RowMax(scores[t], 0), RowMax(scores[t], 1)}, args_.scale * kLog2E);
      PackLeft(Flat(scores[t]), weights[t]);
    }

#pragma unroll
    for (int page = 0; page < kStepPages; ++page) {
#pragma unroll
      for (int step = 0; step < kWidth / 16; ++step) {
        uint32_t right[4];
        values.From(page * kPageSize).LoadRightByInput(step, right);
#pragma unroll
        for (int i = 0; i < 2 * kTiles; ++i) {
          Mma(outputs_[i / 2].values[2 * step + i % 2], weights[i / 2][page], right[i % 2 * 2], right[i % 2 * 2 + 1]);
        }
      }
    }
  }

  __device__ __forceinline__ void WriteOutputs(int kv_head) {
#pragma unroll
    for (int t = 0; t < kTiles; ++t) {
      outputs_[t].SumLanes();
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const int query = OwnQuery(t, half);
        if (query >= tile_.count) continue;
        const int head = kv_head * tile_.heads + tile_.Head(query);
        outputs_[t].Finish(half, SinkOf(args_.sinks, head),
                           static_cast<Bf16*>(args_.out.data) + tile_.Row(query) * args_.out.stride + head * kWidth);
      }
    }
  }

 private:
  static constexpr int kTiles = Memory<kWidth>::kWarpTiles;
  static constexpr int kStepPages = Memory<kWidth>::kStepPages;

  __device__ static int FirstQuery() { return threadIdx.x / kWarpSize * kTiles * kWarpRows; }
  __device__ static int OwnQuery(int t, int half) {
    return FirstQuery() + t * kWarpRows + 8 * half + threadIdx.x % kWarpSize / 4;
  }

  const AttentionArgs& args_;
  const QueryTile& tile_;
  Tile<kWidth> queries_;
  int last_[kTiles][2];  // The positions of this thread's queries.
  RunningOutput<kWidth> outputs_[kTiles];
};

template <int kWidth>
__global__ void __launch_bounds__(kThreads, 2)
    PrefillKernel(const __grid_constant__ AttentionRows rows, const __grid_constant__ AttentionArgs args) {
  constexpr int kQueries = Memory<kWidth>::kQueries;
  constexpr int kStepPages = Memory<kWidth>::kStepPages;
  extern __shared__ __align__(128) char prefill_memory[];
  auto& memory = *reinterpret_cast<Memory<kWidth>*>(prefill_memory);
  const int kv_head = blockIdx.x % args.kv_heads;
  // Later tiles have more to read, so they start first.
  const QueryTile tile =
      FindSpanTile(rows, args.heads / args.kv_heads, kQueries, (gridDim.x - 1 - blockIdx.x) / args.kv_heads);
  if (tile.count <= 0) return;
  const int end = tile.Position(kQueries) + 1;
  const int first_page = WindowStart(tile.Position(0), args.window) / kPageSize;

  const Tile<kWidth> queries = {SharedAddress(memory.queries)};
  const int chunk = threadIdx.x % queries.kRowChunks;
#pragma unroll 1
  for (int query = threadIdx.x / queries.kRowChunks; query < kQueries; query += kThreads / queries.kRowChunks) {
    CopyAsync16(queries.At(query, chunk),
                HeadOf(args, tile.Row(query), kv_head * tile.heads + tile.Head(query)) + chunk * kChunk);
  }

  // A warp copies one page of a step: its keys (kind 0), its values (kind 1), or both.
  const int own_page = threadIdx.x / kWarpSize % kStepPages;
  const int32_t* page_ids = rows.PagesOf(rows.sequences[tile.span.first_row]) + own_page;
  const auto id_of = [&](int page) { return (page + own_page) * kPageSize < end ? page_ids[page] : 0; };
  const auto tile_of = [&](unsigned page, int kind) {
    return Tile<kWidth>{SharedAddress(memory.stages[page / kStepPages % 2][kind])};
  };
  const auto for_own_kinds = [&](int page, const auto& visit) {
#pragma unroll 1
    for (int kind = threadIdx.x / kWarpSize / kStepPages; kind < 2; kind += kWarps / kStepPages) {
      visit(tile_of(page, kind).From(own_page * kPageSize), kind);
    }
  };
  const auto fetch = [&](int page, int id) {
    for_own_kinds(page, [&](Tile<kWidth> to, int kind) {
      CopyPageAsync(to, args.cache, PageStart(args, id, kv_head, kind), end - (page + own_page) * kPageSize);
    });
    CommitCopies();
  };
  fetch(first_page, id_of(first_page));

  Attender<kWidth> attender(args, tile, queries);
#pragma unroll 1
  for (int page = first_page; page * kPageSize < end; page += kStepPages) {
    const int next_id = id_of(page + kStepPages);
    WaitForCopies<0>();
    if (IsFp8(args.cache)) for_own_kinds(page, [](Tile<kWidth> codes, int /*kind*/) { ExpandPage(codes); });
    __syncthreads();
    if ((page + kStepPages) * kPageSize < end) fetch(page + kStepPages, next_id);
    attender.Step(tile_of(page, 0), tile_of(page, 1), page * kPageSize);
  }
  attender.WriteOutputs(kv_head);
}

}  // namespace

void AttendSpans(Context& context, const AttentionRows& rows, const AttentionArgs& args) {
  ForHeadWidth(args.head_dim, [&](auto width) {
    const int64_t tiles = CountSpanTiles(rows, args.heads / args.kv_heads, Memory<width()>::kQueries);
    Launch(context, "attend_spans", PrefillKernel<width()>,
           {Blocks(tiles * args.kv_heads), kThreads, sizeof(Memory<width()>)}, rows, args);
  });
}

}  // namespace moiety::cuda::portable
