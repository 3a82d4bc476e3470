// Exact top-k, a block for each row: a radix search finds the lowest score that is kept, and a last pass lists the
// entries in order.
#include "kernels/cuda/attention/attention.h"
#include "kernels/cuda/attention/select.cuh"
#include "kernels/cuda/cluster_row.cuh"

namespace moiety::cuda {
namespace {

constexpr int64_t kMostScores = 32 << 20;  // At a time.
constexpr int kThreads = kWarpSize * kWarpSize;
constexpr int kPassEntries = kThreads * kChunk;
constexpr int kDigitBits = 11;
constexpr int kBins = 1 << kDigitBits;
static_assert(kBins == 2 * kThreads && kPassEntries < 1 << 16);

// The lowest score that is kept, and how many entries with just that score are.
struct Cut {
  uint32_t rank;
  int equals;
};

struct Shared {
  int bins[kBins];
  int of_warps[kWarpSize];
  Cut cut;
};

// A chunk of scores as numbers that order as they do. NaN counts as the lowest score.
__device__ __forceinline__ void LoadRanks(const float* scores, uint32_t (&ranks)[kChunk]) {
  Chunk values;
  LoadChunk(scores, true, kChunk, values);
#pragma unroll
  for (int i = 0; i < kChunk; ++i) ranks[i] = OrderedBits(fmaxf(values[i], -INFINITY));
}

__device__ __forceinline__ int SumUpToLane(int value) {
#pragma unroll
  for (int step = 1; step < kWarpSize; step *= 2) {
    const int other = __shfl_up_sync(kAllLanes, value, step);
    if (threadIdx.x % kWarpSize >= step) value += other;
  }
  return value;
}

// The sums of `value` over the threads before this one, and over all.
__device__ __forceinline__ int2 ScanBlock(int value, Shared& shared) {
  const int warp = threadIdx.x / kWarpSize;
  const int in_warp = SumUpToLane(value);
  __syncthreads();
  if (threadIdx.x % kWarpSize == kWarpSize - 1) shared.of_warps[warp] = in_warp;
  __syncthreads();
  const int own = shared.of_warps[threadIdx.x % kWarpSize];
  const int up_to = SumUpToLane(own);
  return {__shfl_sync(kAllLanes, up_to - own, warp) + in_warp - value, __shfl_sync(kAllLanes, up_to, kWarpSize - 1)};
}

// Digit by digit from the top, among the entries that have the digits found so far.
__device__ __forceinline__ Cut FindCut(const float* scores, int count, int top_k, Shared& shared) {
  Cut cut = {0, top_k};
#pragma unroll 1
  for (int unknown = 32; unknown > 0; unknown -= kDigitBits) {
    const int shift = max(unknown - kDigitBits, 0);
    const uint32_t rest = ~0U >> (32 - unknown);
    const int high = kBins - 1 - 2 * threadIdx.x;
    shared.bins[high] = shared.bins[high - 1] = 0;
    __syncthreads();
#pragma unroll 2
    for (int first = threadIdx.x * kChunk; first < count; first += kPassEntries) {
      uint32_t ranks[kChunk];
      LoadRanks(scores + first, ranks);
#pragma unroll
      for (int i = 0; i < kChunk; ++i) {
        if (first + i < count && (ranks[i] & ~rest) == cut.rank) atomicAdd(&shared.bins[(ranks[i] & rest) >> shift], 1);
      }
    }
    __syncthreads();
    const int sizes[2] = {shared.bins[high], shared.bins[high - 1]};
    int wanted = cut.equals - ScanBlock(sizes[0] + sizes[1], shared).x;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      if (wanted > 0 && wanted <= sizes[i]) shared.cut = {cut.rank | static_cast<uint32_t>(high - i) << shift, wanted};
      wanted -= sizes[i];
    }
    __syncthreads();
    cut = shared.cut;
  }
  return cut;
}

__device__ __forceinline__ void ListEntries(const float* scores, int count, const Cut& cut, int32_t* list,
                                            Shared& shared) {
  int higher_so_far = 0;
  int equal_so_far = 0;
  for (int start = 0; start < count; start += kPassEntries) {
    const int first = start + threadIdx.x * kChunk;
    uint32_t ranks[kChunk] = {};
    if (first < count) LoadRanks(scores + first, ranks);
    int counts = 0;  // Of higher scores in the low half, and of equal ones in the high.
#pragma unroll
    for (int i = 0; i < kChunk; ++i) {
      if (first + i >= count) ranks[i] = 0;  // Below any score's.
      counts += ranks[i] > cut.rank ? 1 : ranks[i] == cut.rank ? 1 << 16 : 0;
    }
    const int2 sums = ScanBlock(counts, shared);
    int equal = equal_so_far + (sums.x >> 16);
    int place = higher_so_far + (sums.x & 0xffff) + min(equal, cut.equals);
#pragma unroll
    for (int i = 0; i < kChunk; ++i) {
      if (ranks[i] > cut.rank || (ranks[i] == cut.rank && equal++ < cut.equals)) list[place++] = first + i;
    }
    higher_so_far += sums.y & 0xffff;
    equal_so_far += sums.y >> 16;
  }
}

__global__ void __launch_bounds__(kThreads) TopKernel(SelectRound round) {
  __shared__ Shared shared;
  LaunchDependents();
  WaitForInputs();
  const View& selection = round.args.selection;
  int32_t* list = static_cast<int32_t*>(selection.data) + (round.first_row + blockIdx.x) * selection.stride;
  const int visible = round.Visible(blockIdx.x);
  if (visible <= round.top_k()) {
    for (int i = threadIdx.x; i < round.top_k(); i += kThreads) list[i] = i < visible ? i : -1;
    return;
  }
  const float* scores = round.scores + blockIdx.x * round.stride;
  ListEntries(scores, visible, FindCut(scores, visible, round.top_k(), shared), list, shared);
}

// The most entries that a row of a span sees, and at least one.
int64_t MostVisible(const AttentionBatch& batch, const PagedEntries& keys) {
  int64_t most = 1;
  for (const PrefillSpan& span : batch.spans) {
    most = std::max<int64_t>(most, keys.Visible(span.first_position + span.rows - 1));
  }
  return most;
}

}  // namespace

void Select(Context& context, const AttentionBatch& batch, const SelectArgs& args) {
  const Rows rows(batch);
  // The scratch memory follows from the number of rows alone, so longer contexts never need more than the first did.
  const int64_t widest = RoundUp(std::max<int64_t>(args.keys.most_visible(), 1), kChunk);
  const int64_t room = std::min(rows.rows * widest, std::max(kMostScores, widest));
  Scratch scratch(context);
  float* scores = scratch.Take<float>(room);
  const auto select = [&](int begin, int end, int64_t stride) {
    for (int first = begin; first < end;) {
      const SelectRound round = {rows,   args,  first, static_cast<int>(std::min<int64_t>(end - first, room / stride)),
                                 scores, stride};
      if (stride > args.selection.cols) ScoreEntries(context, round);
      Launch(context, "top_k", TopKernel, {Blocks(round.count), kThreads}, round);
      first += round.count;
    }
  };
  select(0, rows.decode_rows, widest);
  select(rows.decode_rows, rows.rows, RoundUp(MostVisible(batch, args.keys), kChunk));
}

}  // namespace moiety::cuda
