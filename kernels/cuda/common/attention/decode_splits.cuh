// How the kernels for decode rows divide their work. work.cuh defines splits and streams.
//
// A CUDA graph fixes the grid, and only the device knows the rows' lengths. So the grid has a few splits for each row,
// enough to fill the GPU, and some spare ones, which go to long rows in proportion to their pages. Every warp works
// that out for itself. A block whose split is not needed exits at once.
#pragma once

#include "kernels/cuda/common/attention/shared_prefix.cuh"
#include "kernels/cuda/common/attention/work.cuh"

namespace moiety::cuda::MOIETY_TIER {

inline constexpr int kMostRowSplits = 32;

// How one launch divides its rows. The grid has a split for each blockIdx.y: first the spare ones, which are then gone
// early if no row needs them, and then each row's first, each row's second, and so on.
struct Splitting {
  int first_row;
  int rows;
  int own;  // The splits that every row may have.
  int spare;
  int fewest_pages;  // In a split, or 0 for the deterministic segments.
  int long_pages;    // The fewest in a split of a row that has spare ones.
  int filling;       // How many splits fill the GPU. A row gets spare ones only up to its share of that.
  bool spare_last;   // Moves the spare ones to the grid's end, where they keep no row's first split waiting.

  unsigned splits() const { return rows * own + spare; }
  // The room for results that are yet to be merged; see Split::first.
  int64_t results() const { return own == 1 && spare == 0 ? 0 : int64_t{rows + std::min(rows, spare)} * own + spare; }
};

// The most pages that a row can attend over.
inline int MostPages(const AttentionRows& rows, int window) {
  return std::min<int>(rows.page_table.cols, window > 0 ? CeilDiv(window, kPageSize) + 1 : INT32_MAX);
}

// Takes away splits that no row can be long enough for.
inline Splitting Bounded(Splitting splitting, int pages) {
  splitting.own = std::clamp(std::min(pages / splitting.fewest_pages, splitting.own), 1, kMostRowSplits);
  const int more = std::min(pages / splitting.long_pages, kMostRowSplits) - splitting.own;
  splitting.spare = std::min(splitting.spare, splitting.rows * std::max(more, 0));
  return splitting;
}

// One split of a row.
struct Split {
  int row;
  int sequence;
  int position;
  int first_page;  // The row's first that is in its window and not in its shared prefix.
  int number = 0;  // Among the row's `count` splits.
  int count = 0;
  int first = 0;  // The row's splits keep their results at consecutive places from here.

  __device__ bool idle() const { return number >= count; }
  __device__ int last_page() const { return position / kPageSize; }
  __device__ unsigned pages() const { return sequence < 0 ? 0 : last_page() + 1 - first_page; }
};

// Finds this block's split. The whole warp must call, and may do so before WaitForInputs().
class SplitFinder {
 public:
  __device__ SplitFinder(const AttentionRows& rows, int window, std::span<const SharedPrefix> prefixes,
                         const Splitting& splitting)
      : rows_(rows), window_(window), prefixes_(prefixes), splitting_(splitting) {}

  __device__ __forceinline__ Split Find() const {
    const int own = Number() - splitting_.spare;
    const int index = own < 0 ? -1 : own % splitting_.rows;
    Split split = Read(index);
    Share share = {};
    if (own < 0 || (splitting_.spare > 0 && MostSpare(split) > 0)) share = Deal(index);
    if (own < 0) {
      if (share.spare == 0) return split;
      split = Read(share.index);
    }
    split.number = own < 0 ? splitting_.own + Number() - share.first_spare : own / splitting_.rows;
    split.count = OwnSplits(split) + share.spare;
    split.first = share.spare == 0 ? index * splitting_.own
                                   : (splitting_.rows + share.rows_before) * splitting_.own + share.first_spare;
    return split;
  }

 private:
  // The block's place in the order that has the spare splits first.
  __device__ int Number() const {
    if (!splitting_.spare_last) return blockIdx.y;
    const int number = blockIdx.y + splitting_.spare;
    return number < gridDim.y ? number : number - gridDim.y;
  }

  // A row's spare splits.
  struct Share {
    int index;
    int spare;
    int first_spare;
    int rows_before;  // The earlier rows that have spare splits.
  };

  // Row number `index` of the launch, or padding if there is none.
  __device__ __forceinline__ Split Read(unsigned index) const {
    Split split = {.row = splitting_.first_row + static_cast<int>(index), .sequence = -1};
    if (index < splitting_.rows) {
      split.sequence = ReadIndex(rows_.sequences + split.row);
      split.position = ReadIndex(rows_.positions + split.row);
      if (split.row < static_cast<int>(prefixes_.size())) split.first_page = ReadIndex(&prefixes_[split.row].pages);
    }
    split.first_page = max(split.first_page, WindowStart(split.position, window_) / kPageSize);
    return split;
  }

  __device__ int OwnSplits(const Split& row) const {
    if (row.sequence < 0 || splitting_.own == 1) return 1;
    const int wanted = splitting_.fewest_pages > 0
                           ? row.pages() / splitting_.fewest_pages
                           : row.last_page() / kFixedSegmentPages - row.first_page / kFixedSegmentPages + 1;
    return max(min(wanted, splitting_.own), 1);
  }
  __device__ int MostSpare(const Split& row) const {
    return max(min(static_cast<int>(row.pages() / splitting_.long_pages), kMostRowSplits) - splitting_.own, 0);
  }

  // The share of row number `index` or, if that is -1, of the row that gets this block's spare split.
  __device__ __forceinline__ Share Deal(int index) const {
    constexpr int kOneRow = 1 << 16;
    const int lane = threadIdx.x % kWarpSize;
    unsigned all_pages = 0;
    unsigned long_pages = 0;  // Of the rows that could use a spare split.
#pragma unroll 1
    for (int first = 0; first < splitting_.rows; first += 2 * kWarpSize) {
      const unsigned pages[] = {Read(first + lane).pages(), Read(first + kWarpSize + lane).pages()};
#pragma unroll
      for (const unsigned own : pages) {
        all_pages += own;
        if (own >= (splitting_.own + 1) * splitting_.long_pages) long_pages += own;
      }
    }
    long_pages = __reduce_add_sync(kAllLanes, long_pages);
    if (long_pages == 0) return {};
    all_pages = __reduce_add_sync(kAllLanes, all_pages);
    int before = 0;  // Two prefix sums in one: of spare splits, and in units of kOneRow, of rows that have any.
#pragma unroll 1
    for (int first = 0; first < splitting_.rows; first += kWarpSize) {
      const Split row = Read(first + lane);
      const int lacking = max(static_cast<int>(row.pages() * splitting_.filling / all_pages) - splitting_.own, 0);
      const int spare =
          min(min(static_cast<int>(row.pages() * splitting_.spare / long_pages), lacking), MostSpare(row));
      int sum = spare > 0 ? spare + kOneRow : 0;
      const int own = sum;
#pragma unroll
      for (int step = 1; step < kWarpSize; step *= 2) {
        const int other = __shfl_up_sync(kAllLanes, sum, step);
        if (lane >= step) sum += other;
      }
      sum += before;
      const unsigned found = __ballot_sync(kAllLanes, index < 0 ? sum % kOneRow > Number() : first + lane == index);
      if (found != 0) {
        const int place = __ffs(found) - 1;
        before = __shfl_sync(kAllLanes, sum - own, place);
        return {first + place, __shfl_sync(kAllLanes, spare, place), before % kOneRow, before / kOneRow};
      }
      before = __shfl_sync(kAllLanes, sum, kWarpSize - 1);
    }
    return {};
  }

  const AttentionRows& rows_;
  int window_;
  std::span<const SharedPrefix> prefixes_;
  const Splitting& splitting_;
};

// A block's queries: up to kMostHeads query heads of one row, which all use `kv_head`.
template <int kMostHeads>
struct Unit {
  int kv_head;
  int first_head;
  int heads;
  bool leads;  // Whether it is the first for its KV head.

  static int CountFor(const AttentionArgs& args) {
    return args.kv_heads * CeilDiv(args.heads / args.kv_heads, kMostHeads);
  }

  __device__ Unit(const AttentionArgs& args, unsigned index) {
    const int group = static_cast<unsigned>(args.heads) / args.kv_heads;
    const unsigned tiles = (group + kMostHeads - 1) / kMostHeads;
    const int first_in_group = index % tiles * kMostHeads;
    kv_head = index / tiles;
    first_head = kv_head * group + first_in_group;
    heads = min(group - first_in_group, kMostHeads);
    leads = first_in_group == 0;
  }

  // The head of args.qkv that is the unit's number `index`, counting its queries, its key and then its value.
  __device__ int HeadAt(const AttentionArgs& args, int index) const {
    return index < heads ? first_head + index : args.heads + min(index - heads, 1) * args.kv_heads + kv_head;
  }
};

// Counts a split as finished, and returns whether it is the last of `count`. If so, this thread sees what was written
// before the others' calls, and the counter is zero again.
__device__ __forceinline__ bool FinishesLast(int32_t* counter, int count) {
  int before;
  asm volatile("atom.acq_rel.gpu.global.inc.u32 %0, [%1], %2;"
               : "=r"(before)
               : "l"(counter), "r"(count - 1)
               : "memory");
  return before == count - 1;
}

// The kernel of sm90/decode_few.cu. Returns false, and launches nothing, if that does not take these rows.
bool AttendFewRows(Context& context, const AttentionRows& rows, const AttentionArgs& args);

}  // namespace moiety::cuda::MOIETY_TIER
