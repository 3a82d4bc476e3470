// Backend::Select on a GPU, and its second stage: the exact top-k of each row's scores, listed in order of entry.
//
// Scores are compared as unsigned numbers that sort as the floats do, which this file calls "ranks". Radix selection
// finds the "cut", the lowest rank that is kept, in three passes of 11 bits. A last pass lists the entries above the
// cut, and the earliest of those equal to it.
//
// With few rows, a cluster of up to 8 blocks takes one row, and each block a slice of its entries. With many, or in the
// portable tier, a row has one block.
#include "kernels/cuda/common/attention/attention.h"
#include "kernels/cuda/common/attention/select.cuh"
#include "kernels/cuda/common/cluster_row.cuh"

namespace moiety::cuda::MOIETY_TIER {
namespace {

constexpr int64_t kMostScores = 32 << 20;  // In scratch memory at a time.
constexpr int kThreads = 512;
constexpr int kWarps = kThreads / kWarpSize;
constexpr int kMostRowBlocks = kHopper ? 8 : 1;
constexpr int kPassEntries = kThreads * kChunk;
constexpr int kDigitBits = 11;
constexpr int kDigits = 3;
constexpr int kBins = 1 << kDigitBits;
static_assert(kBins == 4 * kThreads && kPassEntries < 1 << 16);

// The lowest rank that is kept, and how many of the entries with exactly that rank are kept.
struct Cut {
  uint32_t rank;
  int equals;
};

struct Shared {
  int4 bins[kDigits][kThreads];    // A histogram for each digit, with the bin of the highest value first.
  int2 of_blocks[kMostRowBlocks];  // For each block, its entries above the cut, and equal to it.
  int2 of_this_block;
  int of_warps[kWarps];
  Cut cut;
};

// Loads a chunk of scores as ranks. NaN counts as the lowest score.
__device__ __forceinline__ void LoadRanks(const float* scores, uint32_t (&ranks)[kChunk]) {
  Chunk values;
  LoadChunk(scores, true, kChunk, values);
#pragma unroll
  for (int i = 0; i < kChunk; ++i) ranks[i] = OrderedBits(fmaxf(values[i], -INFINITY));
}

// A block's share of a row.
struct Slice {
  const float* scores;  // The whole row's, not only the slice's.
  int begin;
  int end;
  int block;
  int blocks;                    // A power of two.
  uint32_t first_ranks[kChunk];  // This thread's first chunk, kept in registers. In a short slice it has no other.

  __device__ __forceinline__ void Load(int first, uint32_t (&ranks)[kChunk]) const {
    if (first >= begin + kPassEntries) return LoadRanks(scores + first, ranks);
#pragma unroll
    for (int i = 0; i < kChunk; ++i) ranks[i] = first_ranks[i];
  }
};

__device__ __forceinline__ int SumUpToLane(int value) {
#pragma unroll
  for (int step = 1; step < kWarpSize; step *= 2) {
    const int other = __shfl_up_sync(kAllLanes, value, step);
    if (threadIdx.x % kWarpSize >= step) value += other;
  }
  return value;
}

// Returns the sum of `value` over the block's earlier threads, and its sum over all of them.
__device__ __forceinline__ int2 ScanBlock(int value, Shared& shared) {
  const int warp = threadIdx.x / kWarpSize;
  const int in_warp = SumUpToLane(value);
  __syncthreads();
  if (threadIdx.x % kWarpSize == kWarpSize - 1) shared.of_warps[warp] = in_warp;
  __syncthreads();
  const int own = threadIdx.x % kWarpSize < kWarps ? shared.of_warps[threadIdx.x % kWarpSize] : 0;
  const int up_to = SumUpToLane(own);
  return {__shfl_sync(kAllLanes, up_to - own, warp) + in_warp - value, __shfl_sync(kAllLanes, up_to, kWarpSize - 1)};
}

// Calls visit(rank) for this thread's share of the slice.
template <typename Visit>
__device__ __forceinline__ void ForEachRank(const Slice& slice, const Visit& visit) {
#pragma unroll 1
  for (int first = slice.begin + threadIdx.x * kChunk; first < slice.end; first += kPassEntries) {
    uint32_t ranks[kChunk];
    slice.Load(first, ranks);
#pragma unroll
    for (int i = 0; i < kChunk; ++i) {
      if (first + i < slice.end) visit(ranks[i]);
    }
  }
}

// Finds the cut one digit at a time, from the highest, with a histogram of the entries that match the digits found so
// far. Each block adds up the histograms of the whole cluster, so all of them find the same cut.
__device__ __forceinline__ Cut FindCut(const Slice& slice, int top_k, Shared& shared) {
  Cut cut = {0, top_k};
#pragma unroll 1
  for (int digit = 0; digit < kDigits; ++digit) {
    const int shift = max(32 - (digit + 1) * kDigitBits, 0);
    const uint32_t rest = ~0U >> digit * kDigitBits;
    int* bins = &shared.bins[digit][0].x;
    ForEachRank(slice, [&](uint32_t rank) {
      if ((rank & ~rest) == cut.rank) atomicAdd(bins + (kBins - 1 - ((rank & rest) >> shift)), 1);
    });
    __syncwarp();
    if (slice.blocks == 1) {
      __syncthreads();
    } else if constexpr (kHopper) {
      SyncCluster();
    }
    int4* own = &shared.bins[digit][threadIdx.x];
    int4 parts[kMostRowBlocks] = {*own};
    if constexpr (kHopper) {
#pragma unroll
      for (int i = 1; i < kMostRowBlocks; ++i) {
        if (i < slice.blocks) parts[i] = *InBlock(own, slice.block ^ i);
      }
    }
    int sizes[4] = {};
#pragma unroll
    for (const int4& part : parts) sizes[0] += part.x, sizes[1] += part.y, sizes[2] += part.z, sizes[3] += part.w;
    int wanted = cut.equals - ScanBlock(sizes[0] + sizes[1] + sizes[2] + sizes[3], shared).x;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if (wanted > 0 && wanted <= sizes[i])
        shared.cut = {cut.rank | (kBins - 1 - 4 * threadIdx.x - i) << shift, wanted};
      wanted -= sizes[i];
    }
    __syncthreads();
    cut = shared.cut;
  }
  return cut;
}

// How many entries in the earlier slices are above the cut, and equal to it. After this call, no block reads another's
// shared memory.
__device__ __forceinline__ int2 CountEarlier(const Slice& slice, const Cut& cut, Shared& shared) {
  if (slice.blocks == 1) return {};
  int2 own = {};
  ForEachRank(slice, [&](uint32_t rank) { own.x += rank > cut.rank, own.y += rank == cut.rank; });
  own = {__reduce_add_sync(kAllLanes, own.x), __reduce_add_sync(kAllLanes, own.y)};
  if (threadIdx.x % kWarpSize == 0) {
    atomicAdd(&shared.of_this_block.x, own.x);
    atomicAdd(&shared.of_this_block.y, own.y);
  }
  __syncthreads();
  if constexpr (kHopper) {
    if (threadIdx.x < slice.blocks) *InBlock(&shared.of_blocks[slice.block], threadIdx.x) = shared.of_this_block;
    __syncwarp();
    SyncCluster();
  }
  int2 earlier = {};
  for (int block = 0; block < slice.block; ++block) {
    earlier.x += shared.of_blocks[block].x;
    earlier.y += shared.of_blocks[block].y;
  }
  return earlier;
}

// Writes this slice's kept entries to their places in the row's `list`, which prefix sums give.
__device__ __forceinline__ void ListEntries(const Slice& slice, const Cut& cut, int32_t* list, Shared& shared) {
  auto [higher_so_far, equal_so_far] = CountEarlier(slice, cut, shared);
  for (int start = slice.begin; start < slice.end; start += kPassEntries) {
    const int first = start + threadIdx.x * kChunk;
    uint32_t ranks[kChunk] = {};
    if (first < slice.end) slice.Load(first, ranks);
    int counts = 0;  // The low 16 bits count ranks above the cut, and the high 16 those equal to it.
#pragma unroll
    for (int i = 0; i < kChunk; ++i) {
      if (first + i >= slice.end) ranks[i] = 0;  // Below any score's.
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

__global__ void __launch_bounds__(kThreads, 2) TopKernel(SelectRound round, int blocks, bool ends_beside) {
  __shared__ Shared shared;
  if (!ends_beside) LaunchDependents();
  const int index = blockIdx.x / blocks;
  const int block = blockIdx.x % blocks;
  const View& selection = round.args.selection;
  int32_t* list = static_cast<int32_t*>(selection.data) + (round.first_row + index) * selection.stride;
  const int visible = round.Visible(index);
#pragma unroll
  for (auto& bins : shared.bins) bins[threadIdx.x] = {};
  if (threadIdx.x == 0) shared.of_this_block = {};
  __syncthreads();
  WaitForInputs();
  if (ends_beside) LaunchDependents();
  if (visible <= round.top_k()) {
    for (int i = block * kThreads + threadIdx.x; i < round.top_k(); i += blocks * kThreads)
      list[i] = i < visible ? i : -1;
    return;
  }
  const int share = ((visible - 1) / (blocks * kChunk) + 1) * kChunk;
  Slice slice = {round.scores + index * round.stride, block * share, min((block + 1) * share, visible), block, blocks};
  if (const int first = slice.begin + threadIdx.x * kChunk; first < slice.end)
    LoadRanks(slice.scores + first, slice.first_ranks);
  ListEntries(slice, FindCut(slice, round.top_k(), shared), list, shared);
}

void ListTop(Context& context, const SelectRound& round, bool ends_beside) {
  int blocks = kMostRowBlocks;
  while (blocks > 1 && blocks * round.count > context.multiprocessors()) blocks /= 2;
  Launch(context, "top_k", TopKernel, {Blocks(round.count * blocks), kThreads, 0, Blocks(blocks)}, round, blocks,
         ends_beside);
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

void Select(Context& context, const AttentionBatch& batch, const SelectArgs& args, bool ends_beside) {
  const AttentionRows rows(batch);
  // The scratch memory depends only on the number of rows, not on their positions. So a longer context never needs more
  // than the first step of that size took.
  const int64_t widest = RoundUp(std::max<int64_t>(args.keys.most_visible(), 1), kChunk);
  const int64_t room = std::min(rows.rows * widest, std::max(kMostScores, widest));
  Scratch scratch(context);
  float* scores = scratch.Take<float>(room);
  const auto select = [&](int begin, int end, int64_t stride) {
    for (int first = begin; first < end;) {
      const SelectRound round = {rows,   args,  first, static_cast<int>(std::min<int64_t>(end - first, room / stride)),
                                 scores, stride};
      if (stride > args.selection.cols) ScoreEntries(context, round);
      ListTop(context, round, ends_beside);
      first += round.count;
    }
  };
  select(0, rows.decode_rows, widest);
  select(rows.decode_rows, rows.rows, RoundUp(MostVisible(batch, args.keys), kChunk));
}

}  // namespace moiety::cuda::MOIETY_TIER
