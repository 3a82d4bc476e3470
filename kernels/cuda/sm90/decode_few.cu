// Grouped-query attention for a few decode rows. It does what common/attention/decode.cu does, but with so little work
// the time goes to latency, and so it is built for a short chain of instructions once its inputs are ready:
// - A cluster of blocks shares each split, so that a warp has few pages. The first waits in its registers, and the next
//   in shared memory.
// - A unit has at most 8 query heads. They are the columns of the values' product, which halves its work.
// - The blocks of a cluster merge their results in shared memory. Only a long row has several splits.
#include "kernels/cuda/common/attention/decode_splits.cuh"
#include "kernels/cuda/common/attention/heads.cuh"
#include "kernels/cuda/common/cache_hints.cuh"
#include "kernels/cuda/sm90/cluster_fit.h"
#include "kernels/cuda/sm90/mailbox.cuh"

namespace moiety::cuda::sm90 {
namespace {

constexpr int kHeads = 8;
constexpr int kWarps = kHeads;  // Each merges one head.
constexpr int kThreads = kWarps * kWarpSize;
// Units times the width of a head. With more, the general kernel is faster for long rows, since it has more bytes in
// flight.
constexpr int kMostChannels = 512;

using FewUnit = Unit<kHeads>;

// A head's partial result (see softmax.cuh). `values` has the first half of each chunk, and then the second halves.
template <int kWidth>
struct Result {
  static constexpr int kQuads = kWidth / 4;
  float4 values[kQuads];
  float4 max_and_sum;
};

// A Result in a warp's registers.
template <int kWidth>
struct WarpResult {
  float4 values = {};
  float max;
  float sum;

  __device__ static int Quad() { return threadIdx.x % Result<kWidth>::kQuads; }
  __device__ static bool HasValues() { return threadIdx.x % kWarpSize < Result<kWidth>::kQuads; }

  // Merges up to 32 results, `step` apart.
  __device__ __forceinline__ WarpResult(const Result<kWidth>* parts, int count, int step = 1) {
    const int lane = threadIdx.x % kWarpSize;
    const float4 own = lane < count ? parts[lane * step].max_and_sum : float4{kNoScore};
    max = WarpMax(own.x);
    const float weight = Exp2(own.x - max);
    sum = WarpSum(own.y * weight);
#pragma unroll 8
    for (int i = 0; i < count; ++i) {
      const float4 part = parts[i * step].values[Quad()];
      const float times = __shfl_sync(kAllLanes, weight, i);
      values = {fmaf(part.x, times, values.x), fmaf(part.y, times, values.y), fmaf(part.z, times, values.z),
                fmaf(part.w, times, values.w)};
    }
  }

  template <typename Put>
  __device__ __forceinline__ void Store(Result<kWidth>& to, const Put& put) const {
    if (HasValues()) put(&to.values[Quad()], values);
    if (threadIdx.x % kWarpSize == 0) put(&to.max_and_sum, float4{max, sum});
  }

  __device__ __forceinline__ void Finish(float sink, Bf16* head) const {
    constexpr int kChunks = kWidth / kChunk;
    const float inverse = Normaliser(max, sum, sink);
    if (!HasValues()) return;
    reinterpret_cast<uint2*>(head)[Quad() % kChunks * 2 + Quad() / kChunks] = {
        PackBf16(values.x * inverse, values.y * inverse), PackBf16(values.z * inverse, values.w * inverse)};
  }
};

template <int kWidth>
struct Shared {
  // Each warp's results, by head. Until those are ready, this holds its next page.
  Result<kWidth> by_warp[kWarps][2 * kHeads];
  // The unit's queries, and then the row's own key and value. The padding avoids bank conflicts.
  uint4 heads[kHeads + 2][kWidth / kChunk + 4];
  Result<kWidth> by_block[2 * kHeads];  // [the heads that this block finishes][sender]
  float sinks[kHeads];
  Barrier page_arrived[kWarps];
  Barrier mail;
};

template <int kWidth>
struct Plan {
  Splitting splitting;
  unsigned cluster;
  Result<kWidth>* results;  // Of the splits: [Split::first * heads + head * Split::count + Split::number].
  int32_t* counters;        // For each row and head, how many splits have finished.
};

// One warp's online softmax. With g = lane / 4 and t = lane % 4, a lane holds:
// - of head g's query, and of the keys of tokens g and g + 8, the chunks t, t + 4 and so on;
// - of the values of tokens 2t, 2t + 1, 2t + 8 and 2t + 9, and of the outputs of heads 2t and 2t + 1, the chunks g, g
// + 8. That is not the order in which Mma expects the channels, but it is the same for both its operands.
template <int kWidth>
class Stream {
 public:
  // Calls load(kind, token, chunk, registers) for each chunk of a page that this lane holds. Kind 0 is a key, and 1 a
  // value.
  template <typename Load>
  __device__ __forceinline__ void Set(const Load& load) {
#pragma unroll
    for (int i = 0; i < 2 * kKeyChunks; ++i)
      load(0, g_ + i / kKeyChunks * 8, t_ + i % kKeyChunks * 4, keys_[i / kKeyChunks][i % kKeyChunks]);
#pragma unroll
    for (int i = 0; i < 4 * kValueChunks; ++i)
      load(1, TokenOf(i / kValueChunks), g_ + i % kValueChunks * 8, values_[i / kValueChunks][i % kValueChunks]);
  }

  // Turns the keys into the softmax weights of the page's tokens from `first` to `last`, which may lie outside it.
  __device__ __forceinline__ void Weigh(const Shared<kWidth>& shared, int first, int last, float scale) {
    float sums[2][2][4] = {};
#pragma unroll
    for (int i = 0; i < kKeyChunks; ++i) {
      const uint4 query = shared.heads[g_][t_ + 4 * i];
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        Mma(sums[half][0], {query.x, 0, query.y, 0}, keys_[half][i].x, keys_[half][i].y);
        Mma(sums[half][1], {query.z, 0, query.w, 0}, keys_[half][i].z, keys_[half][i].w);
      }
    }
    float scores[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const float score = (sums[i / 2][0][i % 2] + sums[i / 2][1][i % 2]) * scale;
      scores[i] = TokenOf(i) >= first && TokenOf(i) <= last ? score : -INFINITY;
    }
    const float raised = fmaxf(max_, WarpMax<4>(fmaxf(fmaxf(scores[0], scores[1]), fmaxf(scores[2], scores[3]))));
    decay_ = Exp2(max_ - raised);
    max_ = raised;
#pragma unroll
    for (float& score : scores) score = Exp2(score - raised);
    sum_ = fmaf(sum_, decay_, scores[0] + scores[1] + (scores[2] + scores[3]));
    weights_ = {PackBf16(scores[0], scores[1]), PackBf16(scores[2], scores[3])};
  }

  // Adds the values with those weights to the outputs.
  __device__ __forceinline__ void Accumulate() {
    const float decays[2] = {__shfl_sync(kAllLanes, decay_, 8 * t_), __shfl_sync(kAllLanes, decay_, 8 * t_ + 4)};
#pragma unroll
    for (int i = 0; i < 4 * kValueChunks; ++i) {
      const auto pair = [&](int token) { return (&values_[token][i / 4].x)[i % 4]; };
#pragma unroll
      for (int j = 0; j < 4; ++j) outputs_[i][j] *= decays[j % 2];
      Mma(outputs_[i],
          {__byte_perm(pair(0), pair(1), 0x5410), __byte_perm(pair(0), pair(1), 0x7632),
           __byte_perm(pair(2), pair(3), 0x5410), __byte_perm(pair(2), pair(3), 0x7632)},
          weights_.x, weights_.y);
    }
  }

  __device__ __forceinline__ void Store(Result<kWidth>* heads) const {
#pragma unroll
    for (int i = 0; i < 4 * kValueChunks; ++i) {
      const int odd = i % 2;
      const float(&low)[4] = outputs_[i - odd];
      const float(&high)[4] = outputs_[i - odd + 1];
      heads[2 * t_ + odd].values[i / 2 % 2 * kWidth / kChunk + i / 4 * 8 + g_] = {low[odd], low[odd + 2], high[odd],
                                                                                  high[odd + 2]};
    }
    const float sum = WarpSum<4>(sum_);
    if (t_ == 0) heads[g_].max_and_sum = {max_, sum};
  }

 private:
  static constexpr int kKeyChunks = kWidth / kChunk / 4;
  static constexpr int kValueChunks = kWidth / kChunk / 8;

  __device__ int TokenOf(int i) const { return 2 * t_ + i % 2 + i / 2 * 8; }

  const int g_ = threadIdx.x % kWarpSize / 4;
  const int t_ = threadIdx.x % 4;
  uint4 keys_[2][kKeyChunks];
  uint4 values_[4][kValueChunks];
  uint2 weights_;
  float decay_;
  float max_ = kNoScore;
  float sum_ = 0;
  float outputs_[4 * kValueChunks][4] = {};  // Mma's c, with two neighbouring channels as its rows g and g + 8.
};

// Fills shared.heads, and calls WaitForInputs(). If `page` is not -1, it appends the key and the value there.
template <int kWidth>
__device__ __forceinline__ void PrepareHeads(const AttentionArgs& args, const FewUnit& unit, const Split& split,
                                             int page, Shared<kWidth>& shared) {
  using Head = HeadChunks<kWidth>;
  if (threadIdx.x >= RoundUp((kHeads + 2) * Head::kLanes, kWarpSize)) return;
  const int index = threadIdx.x / Head::kLanes;
  const int kind = index - unit.heads;  // 0 for the key, 1 for the value.
  Bf16* entry = static_cast<Bf16*>(args.cache.data) + PageStart(args, page, unit.kv_head, kind > 0) +
                split.position % kPageSize * kWidth;
  const Head head = PrepareHead<kWidth, /*kWaits=*/true>(args, split.row, unit.HeadAt(args, index), split.position);
  if (kind < 2) head.Store(reinterpret_cast<Bf16*>(shared.heads[kind < 0 ? index : kHeads + kind]));
  if (page >= 0 && (kind == 0 || kind == 1)) head.Store(entry);
}

// Attends over this warp's pages, and leaves its results in shared memory.
template <int kWidth>
__device__ __forceinline__ void RunStream(const AttentionArgs& args, const Plan<kWidth>& plan, const FewUnit& unit,
                                          const Split& split, int rank, const int32_t* page_ids,
                                          Shared<kWidth>& shared) {
  constexpr int kRowChunks = kWidth / kChunk;
  constexpr int kPageBytes = 2 * kPageSize * kWidth * sizeof(Bf16);
  static_assert(kPageBytes <= sizeof(shared.by_warp[0]));
  const int warp = threadIdx.x / kWarpSize;
  const int step = split.count * plan.cluster * kWarps;
  int page = split.first_page + (warp * split.count + split.number) * plan.cluster + rank;
  const auto id_of = [&](int own) { return own <= split.last_page() ? ReadIndex(page_ids + own) : -1; };
  const auto start_of = [&](int id) {
    return reinterpret_cast<const uint4*>(static_cast<const Bf16*>(args.cache.data) +
                                          PageStart(args, id, unit.kv_head, false));
  };
  const auto* next_page = reinterpret_cast<const uint4*>(shared.by_warp[warp]);
  Barrier& arrived = shared.page_arrived[warp];
  const auto fetch = [&](int id) {
    FenceAsyncProxy();
    __syncwarp();
    if (id >= 0 && threadIdx.x % kWarpSize == 0) {
      arrived.ArriveExpecting(kPageBytes);
      CopyBytes(SharedAddress(next_page), start_of(id), kPageBytes, arrived, EvictFirst());
    }
    __syncwarp();
  };
  Stream<kWidth> stream;
  // Takes the keys and values of `page`, by read(chunk of the page). The row's own token and those after it become
  // zeros.
  const auto take = [&](const auto& read) {
    const int tokens = split.position - page * kPageSize;
    stream.Set([&](int kind, int token, int chunk, uint4& to) {
      to = token < tokens ? read((kind * kPageSize + token) * kRowChunks + chunk) : uint4{};
    });
  };

  const int first_ids[] = {id_of(page), id_of(page + step)};
  int later_id = id_of(page + 2 * step);
  const int append_id = unit.leads && rank == 0 && split.number == 0 ? id_of(split.last_page()) : -1;
  if (threadIdx.x % kWarpSize == 0) arrived.Init(1);
  fetch(first_ids[1]);
  take([first = start_of(first_ids[0])](int chunk) { return __ldcg(first + chunk); });
  MeetCluster();
  PrepareHeads(args, unit, split, append_id, shared);
  __syncthreads();

  const int first_position = WindowStart(split.position, args.window);
#pragma unroll 1
  for (uint32_t parity = 0; page <= split.last_page(); parity ^= 1) {
    if (page == split.last_page()) {
      stream.Set([&](int kind, int token, int chunk, uint4& to) {
        if (token == split.position % kPageSize) to = shared.heads[kHeads + kind][chunk];
      });
    }
    stream.Weigh(shared, first_position - page * kPageSize, split.position - page * kPageSize, args.scale * kLog2E);
    stream.Accumulate();
    page += step;
    if (page > split.last_page()) break;
    arrived.Wait(parity);
    take([&](int chunk) { return next_page[chunk]; });
    fetch(later_id);
    later_id = id_of(page + 2 * step);
  }
  __syncwarp();
  stream.Store(shared.by_warp[warp]);
}

// Merges the cluster's results for `head`, and then the row's splits if this is the last of them.
template <int kWidth>
__device__ __forceinline__ void FinishHead(const AttentionArgs& args, const Plan<kWidth>& plan, const Split& split,
                                           int head, float sink, const Result<kWidth>* by_block) {
  WarpResult<kWidth> total(by_block, plan.cluster);
  Bf16* out = static_cast<Bf16*>(args.out.data) + split.row * args.out.stride + head * kWidth;
  if (split.count == 1) return total.Finish(sink, out);
  Result<kWidth>* by_split = plan.results + split.first * args.heads + head * split.count;
  total.Store(by_split[split.number], [](float4* to, float4 values) { *to = values; });
  __syncwarp();
  const bool last =
      threadIdx.x % kWarpSize == 0 && FinishesLast(plan.counters + split.row * args.heads + head, split.count);
  __syncwarp();
  if (__any_sync(kAllLanes, last)) WarpResult<kWidth>(by_split, split.count).Finish(sink, out);
}

template <int kWidth>
__global__ void __maxnreg__(kWidth == 128 ? 160 : 128)
    DecodeFewKernel(const __grid_constant__ AttentionRows rows, const __grid_constant__ AttentionArgs args,
                    const __grid_constant__ Plan<kWidth> plan) {
  extern __shared__ __align__(128) char few_memory[];
  auto& shared = *reinterpret_cast<Shared<kWidth>*>(few_memory);
  LaunchDependents();
  const Split split = SplitFinder(rows, args.window, {}, plan.splitting).Find();
  // The blocks of each row's first split call WaitForInputs(), which is enough to keep the kernels in order.
  if (split.idle()) return;
  const int rank = blockIdx.x % plan.cluster;
  const FewUnit unit(args, blockIdx.x / plan.cluster);
  const int warp = threadIdx.x / kWarpSize;
  if (split.sequence < 0) {
    WaitForInputs();
    auto* out = reinterpret_cast<uint4*>(static_cast<Bf16*>(args.out.data) + split.row * args.out.stride +
                                         unit.first_head * kWidth);
    if (threadIdx.x < unit.heads * kWidth / kChunk) out[threadIdx.x] = {};
    return;
  }
  if (threadIdx.x < unit.heads) shared.sinks[threadIdx.x] = SinkOf(args.sinks, unit.first_head + threadIdx.x);
  if (threadIdx.x == 0) {
    ExpectMail(shared.mail,
               (unit.heads + plan.cluster - 1 - rank) / plan.cluster * plan.cluster * sizeof(Result<kWidth>));
  }
  if (AppendsAhead(rows)) WaitForInputs();
  RunStream(args, plan, unit, split, rank, rows.PagesOf(split.sequence), shared);
  __syncthreads();
  if (warp >= unit.heads) return;
  // Block h % cluster finishes the unit's head h, in its warp h / cluster.
  const int finished = warp * plan.cluster + rank;
  const Mailbox finisher(warp % plan.cluster, shared.mail);
  Result<kWidth>& letter = shared.by_block[warp - warp % plan.cluster + rank];
  WarpResult<kWidth>(&shared.by_warp[0][warp], kWarps, 2 * kHeads).Store(letter, [&](float4* to, float4 values) {
    finisher.Send(to, values);
  });
  if (finished >= unit.heads) return;
  shared.mail.Wait(0);
  FinishHead(args, plan, split, unit.first_head + finished, shared.sinks[finished],
             shared.by_block + warp * plan.cluster);
}

template <int kWidth>
void LaunchFew(Context& context, const AttentionRows& rows, const AttentionArgs& args, int cluster) {
  const int units = FewUnit::CountFor(args);
  const int count = rows.decode_rows;
  const int fewest_pages = cluster * kWarps;
  const int filling = ClustersThatFit(context, cluster) / units;
  const Splitting splitting =
      Bounded({0, count, 1, filling - count, fewest_pages, fewest_pages, filling}, MostPages(rows, args.window));
  Scratch scratch(context);
  const Plan<kWidth> plan = {splitting, static_cast<unsigned>(cluster),
                             scratch.Take<Result<kWidth>>(splitting.results() * args.heads), context.counters()};
  Launch(context, "attend_few_rows", DecodeFewKernel<kWidth>,
         {{units * plan.cluster, splitting.splits()}, kThreads, sizeof(Shared<kWidth>), plan.cluster}, rows, args,
         plan);
}

}  // namespace

bool AttendFewRows(Context& context, const AttentionRows& rows, const AttentionArgs& args) {
  const int units = rows.decode_rows * FewUnit::CountFor(args);
  if (context.deterministic() || args.head_dim > 128 || IsFp8(args.cache) || units * args.head_dim > kMostChannels)
    return false;
  int cluster = std::clamp<int>(CeilDiv(MostPages(rows, args.window), kWarps), 2, kLargestCluster);
  // There must be room for a long row's second split.
  while (cluster > 1 && ClustersThatFit(context, cluster) < 2 * units) --cluster;
  if (cluster == 1) return false;
  (args.head_dim == 64 ? LaunchFew<64> : LaunchFew<128>)(context, rows, args, cluster);
  return true;
}

}  // namespace moiety::cuda::sm90
