// The tiled product's kernel: its entry point, its tensor maps, and the choice of tile shape and of the ring's depth.
// tiled_ring.cuh describes the design and its terms.
#pragma once

#include <algorithm>

#include "kernels/cuda/common/cluster.cuh"
#include "kernels/cuda/sm90/tensor_map.h"
#include "kernels/cuda/sm90/tiled_load.cuh"
#include "kernels/cuda/sm90/tiled_multiply.cuh"

namespace moiety::cuda::sm90 {

inline constexpr int kSharedBytes = 228 << 10;  // The shared memory of a multiprocessor.
inline constexpr int kReservedBytes = 1 << 10;  // What CUDA itself takes of that for each block.
inline constexpr int kSpareBytes = 8 << 10;
inline constexpr int kBandTiles = 8;
inline constexpr int kMostOutputTilesWithoutBands = 48;

template <typename Shape>
__global__ void __launch_bounds__(Shape::kThreads, Shape::kWarpgroups > 1                          ? 1
                                                   : Shape::kPlain || Shape::kRows <= kTileRowStep ? 3
                                                                                                   : 2)
    TiledKernel(const __grid_constant__ TensorMaps maps, const __grid_constant__ Product p,
                const __grid_constant__ Tiling tiling) {
  extern __shared__ __align__(1024) char shared[];
  const Ring<Shape> ring(shared, tiling.stages);
  if (threadIdx.x == 0) asm volatile("prefetch.tensormap [%0];" ::"l"(&maps.weight));
  if (threadIdx.x == 0 && tiling.token_box > 0) asm volatile("prefetch.tensormap [%0];" ::"l"(&maps.tokens));
  if (threadIdx.x == kWarpSize && tiling.y_aligned) asm volatile("prefetch.tensormap [%0];" ::"l"(&maps.outputs));
  const bool paired = Shape::kCanPair && tiling.pair_bits != 0;
  if (threadIdx.x < tiling.stages) {
    ring.control.full[threadIdx.x].Init(kFullArrivals);
    ring.control.empty[threadIdx.x].Init(4 * Shape::kWarpgroups * (paired ? 2 : 1));
    if (paired && threadIdx.x == 0) ring.control.next_work_sent.Init(1);
    FenceAsyncProxy();
  }
  paired ? SyncCluster() : __syncthreads();
  SettleRows(p.rows);
  const int warpgroup = __shfl_sync(kAllLanes, threadIdx.x / kWarpgroupSize, 0);
  if (warpgroup == Shape::kWarpgroups) {
    if constexpr (Shape::kLendsRegisters) asm volatile("setmaxnreg.dec.sync.aligned.u32 104;");
    Loader<Shape>(maps, p, tiling, ring).Run();
  } else {
    if constexpr (Shape::kLendsRegisters) asm volatile("setmaxnreg.inc.sync.aligned.u32 200;");
    Multiplier<Shape>(maps, p, tiling, ring, warpgroup).Run();
  }
}

inline bool DescribeTokens(Context& context, const Product& p, unsigned box_rows, CUtensorMap& map) {
  const cuuint64_t sizes[] = {static_cast<cuuint64_t>(TokenColumns(p)), static_cast<cuuint64_t>(p.rows.count)};
  const cuuint64_t strides[] = {p.x_stride * sizeof(Bf16)};
  const cuuint32_t box[] = {kTileInputs, box_rows};
  return EncodeTensorMap(context, {p.x, false, sizes, strides, box}, map);
}

// The weight's tensor map has five axes: input, row, gate or up, group of 8 rows, and expert. A box of a gated weight
// thus alternates 8 gate rows and their 8 up rows, so that wgmma gives a gate and its up value to the same thread. A
// weight that is not gated uses only the axes of inputs, rows and experts.
inline bool DescribeWeight(Context& context, const Product& p, unsigned box_rows, unsigned box_bytes,
                           CUtensorMap& map) {
  const bool codes = p.format != WeightFormat::kPlain;
  const cuuint64_t row = WeightRowBytes(p);
  const cuuint64_t in = codes ? row : p.in;
  const cuuint64_t out = p.out;
  const cuuint64_t halves = p.gated ? 2 : 1;
  const cuuint64_t sizes[] = {in, p.gated ? 8 : out, halves, p.gated ? out / 8 : 1, static_cast<cuuint64_t>(p.experts)};
  const cuuint64_t strides[] = {row, out * row, (p.gated ? 8 : out) * row, halves * out * row};
  const cuuint32_t box[] = {codes ? box_bytes : kTileInputs, p.gated ? 8 : box_rows, p.gated ? 2U : 1U,
                            p.gated ? box_rows / 16 : 1, 1};
  return EncodeTensorMap(context, {p.weight, codes, sizes, strides, box}, map);
}

// The same axes for 12-bit weights. The first counts words of 8 bytes through a group's blocks, and the second is
// unused.
inline bool DescribeBlocks(Context& context, const Product& p, unsigned box_rows, unsigned box_bytes,
                           CUtensorMap& map) {
  const cuuint64_t group = TwelveBitBytes(kTwelveBitRows, p.in);
  const cuuint64_t groups = p.out / kTwelveBitRows;
  const cuuint32_t halves = p.gated ? 2 : 1;
  const cuuint64_t sizes[] = {group / 8, 1, halves, groups, static_cast<cuuint64_t>(p.experts)};
  const cuuint64_t strides[] = {group, groups * group, group, halves * groups * group};
  const cuuint32_t box[] = {box_bytes / 8, 1, halves, box_rows / kTwelveBitRows / halves, 1};
  return EncodeTensorMap(context, {p.weight, false, sizes, strides, box, /*opaque=*/true}, map);
}

template <typename Shape>
void LaunchTiled(Context& context, const Product& p) {
  static_assert(Shape::kWeightRows == TileWeightRows(Shape::kRows));
  const int tile_outputs = p.gated ? Shape::kWeightRows / 2 : Shape::kWeightRows;
  const int output_tiles = static_cast<int>(CeilDiv(p.out, tile_outputs));
  const int base_stages = static_cast<int>(CeilDiv(p.in, Shape::kStageInputs));
  const int split_stages = static_cast<int>(CeilDiv(base_stages, Shape::kCanSplit ? p.splits : 1));
  const int splits = static_cast<int>(CeilDiv(base_stages, split_stages));
  const int64_t work = static_cast<int64_t>(p.rows.max_tiles) * output_tiles * splits;
  if (work == 0) return;
  const bool dense = p.rows.tiles == nullptr;
  // TMA copies whole boxes. For an expert with one or two rows, a box of tokens would read as much from L2 as its
  // packed weights do, so those rows are gathered.
  const bool few_rows = !Shape::kPlain && p.rows.tile_rows <= kSmallTileRows;
  const bool in_order = (dense || (p.x_sorted && !few_rows)) && !p.adapters.replaces;
  // With few rows a block mostly waits for memory, so two share a multiprocessor, and leave some shared memory for a
  // small kernel to run with them. 4-bit codes need the warps of three blocks to expand as fast as they arrive, and
  // so do experts' adapters, whose stages take a block's time but bring few bytes.
  const bool needs_warps = Shape::kFourBits || (!dense && p.adapters.table != nullptr);
  const int most_blocks = Shape::kWarpgroups > 1 ? 1 : needs_warps && Shape::kRows <= kTileRowStep ? 3 : 2;
  const int blocks_each = static_cast<int>(std::min<int64_t>(CeilDiv(work, context.multiprocessors()), most_blocks));
  const int spare = most_blocks == 2 ? kSpareBytes : 0;
  const int room = kSharedBytes / blocks_each - kReservedBytes - spare - Ring<Shape>::Bytes(0);
  const int stages = std::min(kMostStages, room / (Shape::kStageBytes + Shape::kScaleBytes));
  // With few output tiles, the blocks that run together span several row tiles anyway, and so share weights in L2.
  const bool bands = output_tiles > kMostOutputTilesWithoutBands && (dense || Shape::kRows == kHugeTileRows);
  const bool paired = Shape::kCanPair && in_order && p.adapters.table == nullptr && output_tiles % 2 == 0 &&
                      base_stages > stages && context.multiprocessors() > 1;
  const unsigned cluster = paired ? 2 : 1;
  Scratch scratch(context);
  const Tiling tiling = {
      .stages = stages,
      .output_tiles = paired ? output_tiles / 2 : output_tiles,
      .tile_outputs = tile_outputs,
      .base_stages = base_stages,
      .splits = splits,
      .split_stages = split_stages,
      .split_sums = splits > 1 ? scratch.Take<float4>(work * Shape::kWeightRows * Shape::kRows / 4) : nullptr,
      .split_counts = context.counters(),
      .band = bands ? kBandTiles : 1,
      .token_box = in_order ? std::min(p.rows.tile_rows, kMediumTileRows) : 0,
      .read_once = dense ? p.rows.max_tiles == 1 : Shape::kRows < kHugeTileRows,
      .y_aligned = !p.y_f32 && RowsAligned(p.y, p.y_stride) && p.out % 8 == 0,
      .pair_bits = paired ? 1 : 0,
  };
  TensorMaps maps = {};
  const auto describe = Shape::kTwelveBits ? DescribeBlocks : DescribeWeight;
  if (!describe(context, p, Shape::kWeightRows, Shape::kCodeRowBytes, maps.weight)) return;
  if (in_order && !DescribeTokens(context, p, tiling.token_box, maps.tokens)) return;
  if (tiling.y_aligned && !DescribeOutputs<Shape>(context, p, maps.outputs)) return;
  const unsigned blocks = Blocks(std::min<int64_t>(work, blocks_each * context.multiprocessors())) / cluster * cluster;
  Launch(context, "tiled product", TiledKernel<Shape>, {blocks, Shape::kThreads, Ring<Shape>::Bytes(stages), cluster},
         maps, p, tiling);
}

template <Operands kOperands>
void LaunchOfSize(Context& context, const Product& p) {
  constexpr bool kFourBits = kOperands == Operands::kMxfp4Weights || kOperands == Operands::kInt4Weights;
  using Small = TileShape<kOperands, 1, kSmallTileRows, kFourBits ? 4 : 2>;
  using Large = TileShape<kOperands, 2, kLargeTileRows, Small::kPlain ? 1 : 2>;
  using Huge = TileShape<kOperands, 2, kHugeTileRows, 1>;
  static_assert(Ring<Huge>::Bytes(4) <= kSharedBytes - kReservedBytes);
  const int rows = p.rows.tile_rows;
  if (rows <= kSmallTileRows) return LaunchTiled<Small>(context, p);
  if constexpr (Small::kTwelveBits) {
    if (rows <= kTileRowStep) return LaunchTiled<TileShape<kOperands, 1, kTileRowStep, 2>>(context, p);
  }
  if (rows <= kMediumTileRows) return LaunchTiled<TileShape<kOperands, 1, kMediumTileRows, 2>>(context, p);
  if (rows <= kLargeTileRows) return LaunchTiled<Large>(context, p);
  LaunchTiled<Huge>(context, p);
}

}  // namespace moiety::cuda::sm90
