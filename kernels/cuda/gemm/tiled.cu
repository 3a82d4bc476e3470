// The persistent wgmma product, dense or grouped by expert. tiled_ring.cuh describes how it works.
#include <algorithm>
#include <string>

#include "kernels/cuda/gemm/tiled_load.cuh"
#include "kernels/cuda/gemm/tiled_multiply.cuh"

namespace moiety::cuda {
namespace {

constexpr int kSharedBytes = 228 << 10;  // Of a multiprocessor.
constexpr int kReservedBytes = 1 << 10;  // By the system, for each block.

template <typename Shape>
__global__ void __launch_bounds__(Shape::kThreads, Shape::kWarpgroups == 1 ? 3 : 1)
    TiledKernel(const __grid_constant__ CUtensorMap map, const __grid_constant__ Product p,
                const __grid_constant__ Tiling tiling) {
  extern __shared__ __align__(1024) char shared[];
  const Ring<Shape> ring(shared, tiling.stages);
  if (threadIdx.x == 0) asm volatile("prefetch.tensormap [%0];" ::"l"(&map));
  if (threadIdx.x < tiling.stages) {
    ring.control.full[threadIdx.x].Init(kFullArrivals);
    ring.control.empty[threadIdx.x].Init(4 * Shape::kWarpgroups);
    FenceAsyncProxy();
  }
  __syncthreads();
  SettleRows(p.rows);
  const int warpgroup = __shfl_sync(kAllLanes, threadIdx.x / kWarpgroupSize, 0);
  if (warpgroup == Shape::kWarpgroups) {
    Loader<Shape>(map, p, tiling, ring).Run();
  } else {
    Multiplier<Shape>(p, tiling, ring, warpgroup).Run();
  }
}

// Axes: input, row, gate or up, group of 8 rows, expert. A gated box thus alternates 8 gate rows and their 8 up rows,
// which wgmma hands to one thread. A plain weight has only inputs, rows and experts.
bool DescribeWeight(Context& context, const Product& p, unsigned box_rows, CUtensorMap& map) {
  static const auto encode = MOIETY_DRIVER_ENTRY(cuTensorMapEncodeTiled);
  const cuuint64_t in = p.in;
  const cuuint64_t out = p.out;
  const cuuint64_t row = in * sizeof(Bf16);
  const cuuint64_t halves = p.gated ? 2 : 1;
  const cuuint64_t sizes[] = {in, p.gated ? 8 : out, halves, p.gated ? out / 8 : 1, static_cast<cuuint64_t>(p.experts)};
  const cuuint64_t strides[] = {row, out * row, (p.gated ? 8 : out) * row, halves * out * row};
  const cuuint32_t box[] = {kTileInputs, p.gated ? 8 : box_rows, p.gated ? 2U : 1U, p.gated ? box_rows / 16 : 1, 1};
  const cuuint32_t steps[] = {1, 1, 1, 1, 1};
  const CUresult result =
      encode == nullptr
          ? CUDA_ERROR_NOT_FOUND
          : encode(&map, CU_TENSOR_MAP_DATA_TYPE_BFLOAT16, 5, const_cast<Bf16*>(p.weight), sizes, strides, box, steps,
                   CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
                   static_cast<CUtensorMapL2promotion>(Tune("T_PROMO", 3)), CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  if (result != CUDA_SUCCESS) context.Fail("cuTensorMapEncodeTiled failed with error " + std::to_string(result));
  return result == CUDA_SUCCESS;
}

template <typename Shape>
void LaunchTiled(Context& context, const Product& p) {
  CUtensorMap map;
  if (!DescribeWeight(context, p, Shape::kWeightRows, map)) return;
  const int tile_outputs = p.gated ? Shape::kWeightRows / 2 : Shape::kWeightRows;
  const int output_tiles = static_cast<int>(CeilDiv(p.out, tile_outputs));
  const int64_t work = static_cast<int64_t>(p.rows.max_tiles) * output_tiles;
  const bool dense = p.rows.tiles == nullptr;
  const bool one_wave = work <= context.multiprocessors();
  const int blocks_each = Shape::kWarpgroups == 1 ? Tune("T_BE", one_wave ? 1 : 2) : 1;
  const int room = kSharedBytes / blocks_each - kReservedBytes - Ring<Shape>::Bytes(0) -
                   (Shape::kWarpgroups == 1 ? Tune("T_SPARE", 8) << 10 : 0);
  const Tiling tiling = {
      .stages = std::min(kMostStages, room / Shape::kStageBytes),
      .output_tiles = output_tiles,
      .tile_outputs = tile_outputs,
      .base_stages = static_cast<int>(CeilDiv(p.in, Shape::kStageInputs)),
      .read_once = Tune("T_ONCE", dense ? p.rows.max_tiles == 1 : Shape::kWarpgroups == 1) != 0,
      .prefetch = dense && one_wave && static_cast<int64_t>(p.out) * p.in * 2 <= kPrefetchBytes && Tune("T_TP", 1),
      .y_aligned = !p.y_f32 && RowsAligned(p.y, p.y_stride) && p.out % 8 == 0,
      .fence = Tune("T_FENCE", 1) != 0,
  };
  const unsigned blocks = Blocks(std::min<int64_t>(work, Tune("T_GRID", blocks_each) * context.multiprocessors()));
  Launch(context, "tiled product", TiledKernel<Shape>, {blocks, Shape::kThreads, Ring<Shape>::Bytes(tiling.stages)},
         map, p, tiling);
}

}  // namespace

void TiledProduct(Context& context, const Product& product) {
  using Large = TileShape<2, kLargeTileRows, 1>;
  static_assert(Ring<Large>::Bytes(4) <= kSharedBytes - kReservedBytes);
  if (product.rows.tile_rows <= kSmallTileRows) {
    LaunchTiled<TileShape<1, kSmallTileRows, 2>>(context, product);
  } else if (product.rows.tile_rows <= kMediumTileRows) {
    LaunchTiled<TileShape<1, kMediumTileRows, 2>>(context, product);
  } else {
    LaunchTiled<Large>(context, product);
  }
}

}  // namespace moiety::cuda
