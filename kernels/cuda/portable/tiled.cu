// The portable tier's tiled product: its kernel, how that stores the outputs, and the choice of a piece's shape.
// tiled_stage.cuh describes the design.
//
// A dense product with few pieces would leave most multiprocessors idle, so its inputs may be split among several
// blocks. Each saves its sums, and the last to finish adds them up in order.
#include <algorithm>

#include "kernels/cuda/common/chunks.cuh"
#include "kernels/cuda/portable/tiled_sums.cuh"

namespace moiety::cuda::portable {

namespace {

constexpr int kBand = 8;
constexpr int kLeastSplitInputs = 512;

// Blocks along x go through a band of row pieces before they move to the next outputs, so that those which run at the
// same time share both tokens and weights in L2. y numbers the bands, and z the splits.
struct Grid {
  int band;
  int tile_pieces;  // How many pieces each tile of rows is cut into.
  int split_stages;
  float* split_sums;  // [blocks along x and y][splits][rows][weight rows]
  int32_t* split_counts;
};

// Saves this split's sums. If it is the last of its piece to do so, replaces them by the total and returns true.
template <typename Shape>
__device__ __forceinline__ bool SumSplits(const Grid& grid, int rows, float* sums) {
  constexpr int kSize = Shape::kRows * Shape::kWeightRows;
  const int number = blockIdx.y * gridDim.x + blockIdx.x;
  float* saved = grid.split_sums + int64_t{number} * gridDim.z * kSize;
  const auto for_each = [&](const auto& visit) {
    for (int i = 4 * threadIdx.x; i < rows * Shape::kWeightRows; i += 4 * kPieceThreads) {
      visit(*reinterpret_cast<float4*>(sums + i / Shape::kWeightRows * Shape::kSumStride + i % Shape::kWeightRows),
            reinterpret_cast<float4*>(saved + i));
    }
  };
  for_each([&](const float4& own, float4* first_split) { __stcg(first_split + blockIdx.z * (kSize / 4), own); });
  __syncthreads();
  bool last = false;
  if (threadIdx.x == 0) {
    __threadfence();
    last = atomicInc(reinterpret_cast<unsigned*>(grid.split_counts) + number, gridDim.z - 1) == gridDim.z - 1;
    __threadfence();
  }
  if (__syncthreads_or(last) == 0) return false;
  for_each([&](float4& own, const float4* first_split) {
    float4 total = {};
#pragma unroll 4
    for (int split = 0; split < gridDim.z; ++split) {
      const float4 part = __ldcg(first_split + split * (kSize / 4));
      total = {total.x + part.x, total.y + part.y, total.z + part.z, total.w + part.w};
    }
    own = total;
  });
  __syncthreads();
  return true;
}

// Adds the bias, applies the activation and stores. A thread takes the same eight outputs of several rows.
template <typename Shape>
__device__ __forceinline__ void StoreOutputs(const Piece<Shape>& piece, const float* sums, const Chunked& y) {
  const Product& p = piece.p;
  const int lanes = piece.OutputsOf(p) / kChunk;
  const int column = threadIdx.x % lanes * kChunk;
  const int output = piece.first_output + column;
  if (output >= p.out) return;
  Chunk biases[2] = {};
  if (p.bias != nullptr) {
    const Bf16* own = p.bias + piece.tile.expert * p.bias_stride + output;
    LoadChunk(own, false, p.out - output, biases[0]);
    if (p.gated) LoadChunk(own + p.out, false, kChunk, biases[1]);
  }
#pragma unroll 1
  for (int row = threadIdx.x / lanes; row < piece.tile.count; row += kPieceThreads / lanes) {
    Chunk values;
    LoadChunk(sums + row * Shape::kSumStride + column, true, kChunk, values);
#pragma unroll
    for (int i = 0; i < kChunk; ++i) values[i] += biases[0][i];
    if (p.gated || p.self_gated) {
      Chunk ups;
      LoadChunk(sums + row * Shape::kSumStride + column + (p.gated ? Shape::kWeightRows / 2 : 0), true, kChunk, ups);
#pragma unroll
      for (int i = 0; i < kChunk; ++i) {
        values[i] = Activate(p.activation, values[i], p.gated ? ups[i] + biases[1][i] : values[i]);
      }
    }
    y.Store(piece.tile.first + row, output, values);
  }
}

constexpr int ResidentBlocks(int rows) { return rows <= kSmallTileRows ? 4 : 2; }

template <typename Shape>
__global__ void __launch_bounds__(kPieceThreads, ResidentBlocks(Shape::kRows))
    TiledKernel(const __grid_constant__ Product p, const __grid_constant__ Grid grid,
                const __grid_constant__ Chunked y) {
  extern __shared__ __align__(128) char ring[];
  __shared__ AdaptedRows<Shape::kRows> adapted;
  const int number = blockIdx.y * grid.band + blockIdx.x % grid.band;
  const int index = number / grid.tile_pieces;
  if (index >= p.rows.max_tiles) return;
  const int tiles = TileCount(p.rows);
  const RowTile tile = TileAt(p.rows, index);  // Loaded without waiting for the count. Past that it is garbage.
  const int skipped = number % grid.tile_pieces * Shape::kRows;
  if (index >= tiles || skipped >= tile.count) return;
  const Piece<Shape> piece = {p,
                              {tile.expert, tile.first + skipped, min(tile.count - skipped, Shape::kRows)},
                              static_cast<int>(blockIdx.x) / grid.band * Piece<Shape>::OutputsOf(p)};
  const int first = blockIdx.z * grid.split_stages;
  const int end = min(first + grid.split_stages, (p.in + Shape::kStageInputs - 1) / Shape::kStageInputs);
  const auto stage_of = [&](unsigned step) { return PieceStage<Shape>{ring + step % Shape::kStages * Shape::kBytes}; };

  // The weights are on their way while the tokens' rows are looked up.
  const WeightCopier<Shape> weights(piece);
#pragma unroll 1
  for (int step = first; step < min(first + Shape::kStages - 1, end); ++step) weights.Copy(step, stage_of(step));
  const TokenCopier<Shape> tokens(piece);
#pragma unroll 1
  for (int step = first; step < first + Shape::kStages - 1; ++step) {
    if (step < end) tokens.Copy(step, stage_of(step));
    CommitCopies();
  }
  if (p.adapters.table != nullptr && threadIdx.x < Shape::kRows) {
    const bool exists = threadIdx.x < piece.tile.count;
    const RowOrigin origin = OriginOf(p, piece.tile.first + (exists ? threadIdx.x : 0));
    adapted.slots[threadIdx.x] = exists ? p.adapters.token_slots[origin.token] : -1;
    adapted.routes[threadIdx.x] = origin.route;
    adapted.x_rows[threadIdx.x] = origin.x_row;
  }

  WarpSums<Shape> sums(piece);
#pragma unroll 1
  for (int step = first; step < end; ++step) {
    WaitForCopies<Shape::kStages - 2>();
    __syncthreads();
    if (const int later = step + Shape::kStages - 1; later < end) {
      weights.Copy(later, stage_of(later));
      tokens.Copy(later, stage_of(later));
    }
    CommitCopies();
    sums.AddStage(step, stage_of(step));
  }
  sums.Rescale();
  if (p.adapters.table != nullptr) sums.AddAdapters(adapted, blockIdx.z == 0);

  auto* totals = reinterpret_cast<float*>(ring);
  __syncthreads();
  sums.Store(totals);
  __syncthreads();
  if (gridDim.z == 1 || SumSplits<Shape>(grid, piece.tile.count, totals)) StoreOutputs(piece, totals, y);
}

template <typename Shape>
void LaunchPieces(Context& context, Product p) {
  const bool dense = p.rows.tiles == nullptr;
  if (dense) {
    p.rows.tile_rows = Shape::kRows;
    p.rows.max_tiles = static_cast<int>(CeilDiv(p.rows.count, Shape::kRows));
  }
  const int tile_pieces = static_cast<int>(CeilDiv(p.rows.tile_rows, Shape::kRows));
  const int pieces = p.rows.max_tiles * tile_pieces;
  if (pieces == 0) return;
  // The small pieces of experts share no weights.
  const int band = dense || Shape::kRows > kSmallTileRows ? std::min(pieces, kBand) : 1;
  dim3 blocks = {band * Blocks(p.out, Piece<Shape>::OutputsOf(p)), Blocks(pieces, band)};
  const int stages = static_cast<int>(CeilDiv(p.in, Shape::kStageInputs));
  const int room = ResidentBlocks(Shape::kRows) * context.multiprocessors() / static_cast<int>(blocks.x * blocks.y);
  const int splits = dense && !context.deterministic() ? std::max(std::min(room, p.in / kLeastSplitInputs), 1) : 1;
  const int split_stages = static_cast<int>(CeilDiv(stages, splits));
  blocks.z = Blocks(stages, split_stages);
  Scratch scratch(context);
  const int64_t split_sums = int64_t{blocks.x} * blocks.y * blocks.z * Shape::kRows * Shape::kWeightRows;
  const Grid grid = {band, tile_pieces, split_stages, blocks.z > 1 ? scratch.Take<float>(split_sums) : nullptr,
                     context.counters()};
  const View y = {p.y, p.y_f32 ? DType::kF32 : DType::kBF16, p.rows.count, p.out, p.y_stride};
  Launch(context, "tiled product", TiledKernel<Shape>, {blocks, kPieceThreads, Shape::kRingBytes}, p, grid, Chunked(y));
}

template <Operands kOperands>
void LaunchOfSize(Context& context, const Product& p) {
  constexpr bool kFourBits = kOperands == Operands::kMxfp4Weights || kOperands == Operands::kInt4Weights;
  using Small = PieceShape<kOperands, 1, kSmallTileRows, kFourBits ? 4 : 2, 3>;
  using Large = PieceShape<kOperands, 2, kLargeTileRows, 1, 3>;
  bool small = p.rows.tile_rows <= kSmallTileRows;
  if (p.rows.tiles == nullptr) {
    // Without splits, only small pieces can spread a small product over the multiprocessors.
    const int64_t large_pieces = CeilDiv(p.rows.count, Large::kRows) * CeilDiv(p.out, Large::kWeightRows);
    small = p.rows.count <= kSmallTileRows || (context.deterministic() && 2 * large_pieces < context.multiprocessors());
  }
  small ? LaunchPieces<Small>(context, p) : LaunchPieces<Large>(context, p);
}

}  // namespace

void TiledBf16Product(Context& context, const Product& p) { LaunchOfSize<Operands::kPlain>(context, p); }
void TiledTwelveBitProduct(Context& context, const Product& p) {
  LaunchOfSize<Operands::kTwelveBitWeights>(context, p);
}
void TiledMxfp4Product(Context& context, const Product& p) { LaunchOfSize<Operands::kMxfp4Weights>(context, p); }
void TiledInt4Product(Context& context, const Product& p) { LaunchOfSize<Operands::kInt4Weights>(context, p); }
void TiledFp8Product(Context& context, const Product& p) {
  if (p.fp8_tokens) return LaunchPieces<PieceShape<Operands::kFp8Both, 2, kMediumTileRows, 1, 3>>(context, p);
  LaunchOfSize<Operands::kFp8Weights>(context, p);
}

}  // namespace moiety::cuda::portable
