// Grouped-query attention for prefill under --deterministic. It adds in exactly the order of the decode kernel, so a
// token gets the same bits from either. A block takes 128 queries of one KV head through their pages, four at a time.
// In the portable tier it takes half as many of both, for lack of shared memory.
#include "kernels/cuda/common/attention/heads.cuh"
#include "kernels/cuda/common/attention/tiles.cuh"
#include "kernels/cuda/common/attention/work.cuh"

namespace moiety::cuda::MOIETY_TIER {
namespace {

constexpr int kStepPages = kHopper ? 4 : 2;
constexpr int kWarps = 2 * kStepPages;  // Each copies one page's keys or values.
constexpr int kThreads = kWarps * kWarpSize;
constexpr int kQueries = kWarps * kWarpRows;
constexpr int kStages = kHopper ? 3 : 2;

// Wider heads would not fit in registers, so two blocks compute the same scores, and each half of the outputs.
template <int kWidth>
constexpr int kOutputs = std::min(kWidth, 128);
template <int kWidth>
constexpr int kPageBytes = kPageSize*(kWidth + kOutputs<kWidth>)*sizeof(Bf16);

// Visits pages and merges partial results in the order of a deterministic decode: split by split, and within a split
// stream by stream (work.cuh defines both). A step is kStepPages pages of one stream, and a round is one segment of
// every split.
template <int kWidth>
class DecodeOrder {
 public:
  using Output = RunningOutput<kOutputs<kWidth>>;
  static constexpr int kSharedBytes = kThreads * (sizeof(Output) + 4);

  __device__ DecodeOrder(int first_page, int last_page, char* shared)
      : first_page_(first_page),
        last_page_(last_page),
        stream_steps_((last_page / kRoundPages - first_page / kRoundPages + 1) * kSegmentSteps),
        // The threads' totals lie an odd number of words apart, to avoid bank conflicts.
        total_(*reinterpret_cast<Output*>(shared + threadIdx.x * (kSharedBytes / kThreads))) {
    total_ = {};
  }

  __device__ int steps() const {
    return min(last_page_ / kFixedSegmentPages + 1, kFixedSplits) * kStreams * stream_steps_;
  }
  __device__ int FirstPage(int step) const {
    const int stream = step / stream_steps_;
    const int round = first_page_ / kRoundPages + step % stream_steps_ / kSegmentSteps;
    return round * kRoundPages + stream / kStreams * kFixedSegmentPages + step % kSegmentSteps * kStepPages * kStreams +
           stream % kStreams;
  }

  __device__ __forceinline__ void Attend(int step, const uint32_t (&queries)[kWidth / 16][4], uint32_t pages,
                                         const Visible& visible, float scale) {
    const int first = FirstPage(step);
#pragma unroll 1
    for (int i = 0; i < kStepPages; ++i) {
      if (const int page = first + i * kStreams; page >= first_page_ && page <= last_page_) {
        AttendPage(queries, Tile<kWidth>{pages + i * kPageBytes<kWidth>}, page * kPageSize, visible, scale, stream_);
      }
    }
    if ((step + 1) % stream_steps_ != 0) return;
    stream_.SumLanes();
    MoveInto(split_, stream_);
    if ((step + 1) % (kStreams * stream_steps_) == 0) MoveInto(total_, split_);
  }

  __device__ const Output& Finish() const { return total_; }

 private:
  static constexpr int kRoundPages = kFixedSplits * kFixedSegmentPages;
  static constexpr int kSegmentSteps = kFixedSegmentPages / (kStreams * kStepPages);

  __device__ __forceinline__ static void MoveInto(Output& to, Output& from) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const Join join(to.max[half], from.max[half]);
      to.sum[half] = join(to.sum[half], from.sum[half]);
#pragma unroll
      for (int i = 0; i < kOutputs<kWidth> / 4; ++i) {
        float& value = to.values[i / 2][2 * half + i % 2];
        value = join(value, from.values[i / 2][2 * half + i % 2]);
      }
    }
    from = {};
  }

  int first_page_;
  int last_page_;
  int stream_steps_;
  Output stream_;
  Output split_;
  Output& total_;  // In shared memory, since no registers are left for it.
};

template <int kWidth>
__global__ void __launch_bounds__(kThreads, 1) PrefillKernel(AttentionRows rows, AttentionArgs args) {
  extern __shared__ __align__(128) char prefill_memory[];
  LaunchDependents();
  const int warp = threadIdx.x / kWarpSize;
  const int group = args.heads / args.kv_heads;
  const int kv_head = blockIdx.x % args.kv_heads;
  WaitForInputs();
  // Later tiles have more to read, so they start first.
  const QueryTile tile = FindSpanTile(rows, group, kQueries, (gridDim.x - 1 - blockIdx.x) / args.kv_heads);
  if (tile.count <= 0) return;
  const int32_t* page_ids = rows.PagesOf(rows.sequences[tile.span.first_row]);
  const int end = tile.Position(kQueries) + 1;
  const int first_page = WindowStart(tile.Position(0), args.window) / kPageSize;
  constexpr int kStageBytes = kStepPages * kPageBytes<kWidth>;
  const auto stage_of = [&](int step) { return SharedAddress(prefill_memory) + step % kStages * kStageBytes; };
  const int first_output = blockIdx.y * kOutputs<kWidth>;
  DecodeOrder<kWidth> order(first_page, (end - 1) / kPageSize, prefill_memory + kStages * kStageBytes);

  struct Source {
    int id;
    int tokens;
  };
  const auto source_of = [&](int step) -> Source {
    const int page = order.FirstPage(step) + warp / 2 * kStreams;
    if (step >= order.steps() || page < first_page || page * kPageSize >= end) return {0, 0};
    return {page_ids[page], end - page * kPageSize};
  };
  const auto own_keys = [&](int step) { return Tile<kWidth>{stage_of(step) + warp / 2 * kPageBytes<kWidth>}; };
  const auto own_values = [&](int step) { return Tile<kOutputs<kWidth>>{own_keys(step).From(kPageSize).address}; };
  const auto fetch = [&](int step, const Source& source) {
    if (step < order.steps()) {
      const int64_t start = PageStart(args, source.id, kv_head, warp % 2);
      if (warp % 2 == 0) {
        CopyPageAsync(own_keys(step), args.cache, start, source.tokens);
      } else {
        CopyPageAsync(own_values(step), args.cache, start + first_output, source.tokens, kWidth);
      }
    }
    CommitCopies();
  };
  Source first_sources[kStages - 1];
#pragma unroll
  for (int step = 0; step < kStages - 1; ++step) first_sources[step] = source_of(step);
  Source source = source_of(kStages - 1);
#pragma unroll
  for (int step = 0; step < kStages - 1; ++step) fetch(step, first_sources[step]);

  const int first_query = warp * kWarpRows + threadIdx.x % kWarpSize / 4;
  uint32_t queries[kWidth / 16][4];
  Visible visible;
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int query = first_query + 8 * half;
    visible.last[half] = tile.Position(query);
    visible.first[half] = WindowStart(visible.last[half], args.window);
    const auto* pairs =
        reinterpret_cast<const uint32_t*>(HeadOf(args, tile.Row(query), kv_head * group + tile.Head(query)));
#pragma unroll
    for (int i = 0; i < kWidth / 8; ++i) queries[i / 2][i % 2 * 2 + half] = pairs[i * 4 + threadIdx.x % 4];
  }

  for (int step = 0; step < order.steps(); ++step) {
    WaitForCopies<kStages - 2>();
    if (IsFp8(args.cache)) warp % 2 == 0 ? ExpandPage(own_keys(step)) : ExpandPage(own_values(step));
    __syncthreads();
    fetch(step + kStages - 1, source);
    source = source_of(step + kStages);
    if (warp * kWarpRows < tile.count) {
      order.Attend(step, queries, stage_of(step), visible, __fmul_rn(args.scale, kLog2E));
    }
  }

  const auto& output = order.Finish();
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    if (const int query = first_query + 8 * half; query < tile.count) {
      const int head = kv_head * group + tile.Head(query);
      output.Finish(
          half, SinkOf(args.sinks, head),
          static_cast<Bf16*>(args.out.data) + tile.Row(query) * args.out.stride + head * kWidth + first_output);
    }
  }
}

template <int kWidth>
void LaunchPrefill(Context& context, const AttentionRows& rows, const AttentionArgs& args) {
  const int64_t blocks = CountSpanTiles(rows, args.heads / args.kv_heads, kQueries) * args.kv_heads;
  constexpr int kBytes = kStages * kStepPages * kPageBytes<kWidth> + DecodeOrder<kWidth>::kSharedBytes;
  Launch(context, "attend_spans_in_decode_order", PrefillKernel<kWidth>,
         {{Blocks(blocks), kWidth / kOutputs<kWidth>}, kThreads, kBytes}, rows, args);
}

}  // namespace

void AttendSpansInDecodeOrder(Context& context, const AttentionRows& rows, const AttentionArgs& args) {
  ForHeadWidth(args.head_dim, [&](auto width) { LaunchPrefill<width()>(context, rows, args); });
}

}  // namespace moiety::cuda::MOIETY_TIER
