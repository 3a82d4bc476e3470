// The steps before and after the experts' products: sorting the routes by expert slot, and summing the results back
// into their tokens.
//
// - SortRoutes is a counting sort. It gives each route to this rank's experts a row of the sorted order, and cuts each
//   expert's rows into tiles. Each block takes a range of routes: CountKernel counts them by expert, and PlaceKernel
//   takes prefix sums of the counts and assigns the rows. For a decode step's routes there is no CountKernel, and every
//   block of PlaceKernel counts them all.
// - Spread copies the tokens into the sorted order.
// - Combine takes each token's weighted sum of its routes' results, in top-k order.
//
// Rows are assigned with atomics, so their order within one expert may vary from run to run. No result depends on it.
#include <algorithm>

#include "kernels/cuda/common/gemm/product.cuh"

namespace moiety::cuda::MOIETY_TIER {
namespace {

constexpr int kSortThreads = 512;
constexpr int kRoutesPerBlock = 2048;
constexpr int kMostSortBlocks = 32;
constexpr int kRoutesAtOnce = 4;  // That a thread loads.
constexpr int kMostRoutesWithoutCountKernel = 4096;
constexpr int kCombineThreads = 128;
constexpr int kLeastRowsForOneBlock = 1024;

struct Sort {
  const int32_t* slots;
  int routes;
  int per_block;
  int first_slot;
  int experts;
  int tile_rows;
  int row_step;           // A tile begins at a multiple of this, counted from its expert's first row.
  int32_t* block_counts;  // [blocks][experts]. Null if there is no CountKernel.
  RowTile* tiles;
  int32_t* numbers;  // The count of tiles, then two work counters.
  int32_t* route_of_row;
  int32_t* row_of_route;

  __device__ int first_route() const { return blockIdx.x * per_block; }
};

// Calls visit(route, expert) for this thread's share of the routes from `begin` to before `end`. `expert` counts from
// this rank's first expert slot, and is -1 for a route to another rank.
template <typename Visit>
__device__ void ForEachRoute(const Sort& p, int begin, int end, Visit visit) {
  end = min(end, p.routes);
#pragma unroll 1
  for (int first = begin + threadIdx.x; first < end; first += kRoutesAtOnce * kSortThreads) {
    int slots[kRoutesAtOnce];
#pragma unroll
    for (int i = 0; i < kRoutesAtOnce; ++i) slots[i] = p.slots[min(first + i * kSortThreads, end - 1)];
#pragma unroll
    for (int i = 0; i < kRoutesAtOnce; ++i) {
      const int route = first + i * kSortThreads;
      const int expert = slots[i] - p.first_slot;
      if (route < end) visit(route, expert >= 0 && expert < p.experts ? expert : -1);
    }
  }
}

// Counts the routes from `begin` to before `end` by expert. Those of earlier blocks are also counted in the upper half
// of each word.
__device__ void CountRoutes(const Sort& p, int begin, int end, int* counts) {
  for (int e = threadIdx.x; e < p.experts; e += kSortThreads) counts[e] = 0;
  __syncthreads();
  WaitForInputs();
  ForEachRoute(p, begin, end, [&](int route, int expert) {
    if (expert >= 0) atomicAdd(counts + expert, route < p.first_route() ? 1 << 16 | 1 : 1);
  });
  __syncthreads();
}

__global__ void __launch_bounds__(kSortThreads) CountKernel(const __grid_constant__ Sort p) {
  extern __shared__ int counts[];
  LaunchDependents();
  CountRoutes(p, p.first_route(), p.first_route() + p.per_block, counts);
  for (int e = threadIdx.x; e < p.experts; e += kSortThreads) p.block_counts[blockIdx.x * p.experts + e] = counts[e];
}

// An exclusive prefix sum: returns `total` plus the sum of `value` over the block's earlier threads, and then adds the
// whole block's sum to `total`.
__device__ int2 SumBefore(int2 value, int2& total) {
  __shared__ int2 warp_sums[kSortThreads / kWarpSize];
  const int lane = threadIdx.x % kWarpSize;
  int2 sum = value;
#pragma unroll
  for (int step = 1; step < kWarpSize; step *= 2) {
    const int2 other = {__shfl_up_sync(kAllLanes, sum.x, step), __shfl_up_sync(kAllLanes, sum.y, step)};
    if (lane >= step) sum = {sum.x + other.x, sum.y + other.y};
  }
  if (lane == kWarpSize - 1) warp_sums[threadIdx.x / kWarpSize] = sum;
  __syncthreads();
  const int2 own = lane < kSortThreads / kWarpSize ? warp_sums[lane] : int2{};
  const int2 earlier = lane < threadIdx.x / kWarpSize ? own : int2{};
  const int2 before = {total.x + __reduce_add_sync(kAllLanes, earlier.x) + sum.x - value.x,
                       total.y + __reduce_add_sync(kAllLanes, earlier.y) + sum.y - value.y};
  total = {total.x + __reduce_add_sync(kAllLanes, own.x), total.y + __reduce_add_sync(kAllLanes, own.y)};
  __syncthreads();
  return before;
}

__global__ void __launch_bounds__(kSortThreads) PlaceKernel(const __grid_constant__ Sort p) {
  // This block's next free row for each expert. Without CountKernel it first holds the counts.
  extern __shared__ int next_row[];
  LaunchDependents();
  const bool counts = p.block_counts == nullptr;
  if (counts) CountRoutes(p, 0, p.routes, next_row);
  WaitForInputs();

  int2 total = {};  // Rows and tiles.
  for (int base = 0; base < p.experts; base += kSortThreads) {
    const int e = base + threadIdx.x;
    const int counted = counts && e < p.experts ? next_row[e] : 0;
    int count = counted & 0xffff;
    int in_earlier_blocks = counted >> 16;
#pragma unroll 8
    for (int block = 0; block < (!counts && e < p.experts ? gridDim.x : 0); ++block) {
      if (block == blockIdx.x) in_earlier_blocks = count;
      count += p.block_counts[block * p.experts + e];
    }
    const int tiles = (count + p.tile_rows - 1) / p.tile_rows;
    const int2 first = SumBefore({count, tiles}, total);
    if (e < p.experts) next_row[e] = first.x + in_earlier_blocks;
    // An expert's tiles are about equally long, since a short one would be limited by reading its weights.
    const int steps = (count + p.row_step - 1) / p.row_step;
    const auto start = [&](int t) { return min((t * steps + tiles - 1) / tiles * p.row_step, count); };
    for (int t = blockIdx.x; t < tiles; t += gridDim.x) {
      const int4 tile = {e, first.x + start(t), start(t + 1) - start(t), 0};
      *reinterpret_cast<int4*>(p.tiles + first.y + t) = tile;
    }
  }
  if (blockIdx.x == 0 && threadIdx.x < 3) p.numbers[threadIdx.x] = threadIdx.x == 0 ? total.y : 0;
  __syncthreads();
  ForEachRoute(p, p.first_route(), p.first_route() + p.per_block, [&](int route, int expert) {
    const int row = expert >= 0 ? atomicAdd(next_row + expert, 1) : -1;
    p.row_of_route[route] = row;
    if (row >= 0) p.route_of_row[row] = route;
  });
}

// A thread copies 8 columns of token blockIdx.x to each of that token's sorted rows. `x_stride` and `chunks` are in
// units of 16 bytes.
__global__ void __launch_bounds__(kCombineThreads)
    SpreadKernel(const uint4* x, int64_t x_stride, const int32_t* row_of_route, int per_token, int chunks,
                 uint4* sorted_x) {
  LaunchDependents();
  WaitForInputs();
  const int chunk = blockIdx.y * kCombineThreads + threadIdx.x;
  if (chunk >= chunks) return;
  const uint4 values = x[blockIdx.x * x_stride + chunk];
  for (int j = 0; j < per_token; ++j) {
    const int64_t row = row_of_route[blockIdx.x * per_token + j];
    if (row >= 0) sorted_x[row * chunks + chunk] = values;
  }
}

struct Combination {
  const Bf16* y;  // Its rows are aligned, and padded to a multiple of 8.
  int64_t y_stride;
  const int32_t* row_of_route;
  const float* weights;
  int per_token;
  int hidden;
  Bf16* out;
  int64_t out_stride;
  bool out_aligned;
  bool accumulate;
  bool routed_only;
};

// Adds the results of up to 32 routes to `sums`, in order. Each lane has one route's `row`, or -1, and its `weight`. A
// thread takes kChunks runs of 8 columns, `step` apart, and loads those of kBatch routes at once.
template <int kBatch, int kChunks>
__device__ __forceinline__ void AddRoutes(const Combination& p, int row, float weight, int column, int step,
                                          float (&sums)[kChunks][8]) {
  for (unsigned left = __ballot_sync(kAllLanes, row >= 0); left != 0;) {
    float weights[kBatch];
    uint4 packed[kBatch][kChunks];
#pragma unroll
    for (int j = 0; j < kBatch; ++j, left &= left - 1) {
      const int lane = max(__ffs(left) - 1, 0);
      const Bf16* y = p.y + FromLane(lane, row) * p.y_stride + column;
      weights[j] = FromLane(lane, left != 0 ? weight : 0.0F);
#pragma unroll
      for (int c = 0; c < kChunks; ++c) {
        const bool exists = left != 0 && column + c * step < p.hidden;
        packed[j][c] = exists ? __ldcs(reinterpret_cast<const uint4*>(y + c * step)) : uint4{};
      }
    }
#pragma unroll
    for (int j = 0; j < kBatch * kChunks; ++j) {
      float values[8];
      Unpack8(packed[j / kChunks][j % kChunks], values);
#pragma unroll
      for (int i = 0; i < 8; ++i) sums[j % kChunks][i] += weights[j / kChunks] * values[i];
    }
  }
}

__device__ __forceinline__ void StoreSums(const Combination& p, int column, float (&sums)[8]) {
  Bf16* out = p.out + blockIdx.x * p.out_stride + column;
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    if (p.accumulate && column + i < p.hidden) sums[i] += ToFloat(out[i]);
  }
  if (p.out_aligned) {
    *reinterpret_cast<uint4*>(out) = Pack8(sums);
    return;
  }
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    if (column + i < p.hidden) out[i] = ToBf16(sums[i]);
  }
}

// Sums the results of token blockIdx.x. Routes to other ranks cost no load.
template <int kBatch, int kChunks>
__global__ void __launch_bounds__(kCombineThreads) CombineKernel(const __grid_constant__ Combination p) {
  LaunchDependents();
  WaitForInputs();
  const int64_t first_route = static_cast<int64_t>(blockIdx.x) * p.per_token;
  const int step = gridDim.y * kCombineThreads * 8;
  for (int first = blockIdx.y * kCombineThreads * 8; first < p.hidden; first += kChunks * step) {
    const int column = first + threadIdx.x * 8;
    float sums[kChunks][8] = {};
    bool routed = false;
    for (int base = 0; base < p.per_token; base += kWarpSize) {
      const int j = base + threadIdx.x % kWarpSize;
      const int row = j < p.per_token ? p.row_of_route[first_route + j] : -1;
      const float weight = j < p.per_token ? p.weights[first_route + j] : 0.0F;
      routed |= __any_sync(kAllLanes, row >= 0) != 0;
      AddRoutes<kBatch>(p, row, weight, column, step, sums);
    }
    if (p.routed_only && !routed) return;
#pragma unroll
    for (int c = 0; c < kChunks; ++c) {
      if (column + c * step < p.hidden) StoreSums(p, column + c * step, sums[c]);
    }
  }
}

}  // namespace

SortedRoutes SortRoutes(Context& context, Scratch& scratch, const ExpertsArgs& args, int tile_rows) {
  const int routes = static_cast<int>(args.routes.slots.elements());
  const int experts = static_cast<int>(args.gate_up.count);
  const bool few = routes <= kMostRoutesWithoutCountKernel;
  const unsigned blocks =
      std::clamp<unsigned>(Blocks(routes, few ? kSortThreads : kRoutesPerBlock), 1, kMostSortBlocks);
  const int max_tiles = std::min(routes, routes / tile_rows + experts);
  const Sort p = {
      .slots = args.routes.slots.as<int32_t>(),
      .routes = routes,
      .per_block = static_cast<int>(CeilDiv(routes, blocks)),
      .first_slot = args.first_slot,
      .experts = experts,
      .tile_rows = tile_rows,
      .row_step = kHopper && tile_rows == kHugeTileRows ? kTileRowStep : tile_rows,
      .block_counts = few ? nullptr : scratch.Take<int32_t>(static_cast<int64_t>(blocks) * experts),
      .tiles = scratch.Take<RowTile>(max_tiles),
      .numbers = scratch.Take<int32_t>(3),
      .route_of_row = scratch.Take<int32_t>(routes),
      .row_of_route = scratch.Take<int32_t>(routes),
  };
  const LaunchShape shape = {blocks, kSortThreads, experts * static_cast<int>(sizeof(int))};
  if (!few) Launch(context, "count routes", CountKernel, shape, p);
  Launch(context, "place routes", PlaceKernel, shape, p);
  const Rows rows = {
      .count = routes,
      .per_token = static_cast<int>(args.routes.slots.cols),
      .tile_rows = tile_rows,
      .max_tiles = max_tiles,
      .tiles = p.tiles,
      .tile_count = p.numbers,
      .routes = p.route_of_row,
      .settled = false,
  };
  return {rows, p.row_of_route, p.numbers + 1};
}

void Spread(Context& context, const ExpertsArgs& args, const SortedRoutes& sorted, const View& sorted_x) {
  const int chunks = static_cast<int>(args.x.cols / 8);
  Launch(context, "spread", SpreadKernel, {{Blocks(args.x.rows), Blocks(chunks, kCombineThreads)}, kCombineThreads},
         args.x.as<uint4>(), args.x.stride / 8, sorted.row_of_route, sorted.rows.per_token, chunks,
         sorted_x.as<uint4>());
}

void Combine(Context& context, const ExpertsArgs& args, const SortedRoutes& sorted, const View& y) {
  const View& out = args.out;
  const Combination p = {
      .y = y.as<Bf16>(),
      .y_stride = y.stride,
      .row_of_route = sorted.row_of_route,
      .weights = args.routes.weights.as<float>(),
      .per_token = args.each_route ? 1 : sorted.rows.per_token,
      .hidden = static_cast<int>(out.cols),
      .out = out.as<Bf16>(),
      .out_stride = out.stride,
      .out_aligned = RowsAligned(out.data, out.stride) && out.cols % 8 == 0,
      .accumulate = args.accumulate,
      .routed_only = args.routed_only,
  };
  // On many ranks most rows have no route here, and then each should cost only one block.
  const bool one_block = args.routed_only && out.rows >= kLeastRowsForOneBlock;
  Launch(context, "combine", one_block ? CombineKernel<4, 2> : CombineKernel<8, 1>,
         {{Blocks(out.rows), one_block ? 1 : Blocks(out.cols, 8 * kCombineThreads)}, kCombineThreads}, p);
}

}  // namespace moiety::cuda::MOIETY_TIER
