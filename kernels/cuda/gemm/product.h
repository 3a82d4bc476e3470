// One matrix product as the kernels of this folder see it, and the functions that launch them.
#pragma once

#include <cstdint>

#include "kernels/cuda/context.h"

#include "kernels/expert_args.h"

namespace moiety::cuda {

// Consecutive rows that share a matrix.
struct alignas(16) RowTile {
  int32_t expert = 0;
  int32_t first = 0;
  int32_t count = 0;
};

// The rows of a product: tokens for a dense one, and for experts the routes, sorted by slot on the device.
struct Rows {
  int count = 0;      // Tokens, or all their routes, whether or not they stay on this rank.
  int per_token = 1;  // Route r belongs to token r / per_token.
  int tile_rows = 0;
  int max_tiles = 0;
  const RowTile* tiles = nullptr;  // Null for a dense product, as are the next two.
  const int32_t* tile_count = nullptr;
  const int32_t* routes = nullptr;  // Each row's route.
  // An earlier kernel has waited for the sort before letting its dependents start, so the lists above may be read
  // before WaitForInputs. A kernel that finds this false must do the same for those after it.
  bool settled = true;
};

struct Adapters {
  const LoraFactors* table = nullptr;
  const int32_t* token_slots = nullptr;
  int slots = 0;
  int experts = 1;
  int parts = 1;
  int32_t part_begin[kMaxLoraParts] = {};
  int max_rank = 0;  // A multiple of kLoraRankAlignment.
  bool replaces = false;
  const uint16_t* shrunk = nullptr;  // BF16 [routes][parts][max_rank], once Shrink has run.
};

// y[row] = W[expert] x + bias + the adapter's term; if `gated`, the activation of that vector's two halves.
struct Product {
  Rows rows;
  const uint16_t* x = nullptr;
  int64_t x_stride = 0;
  bool x_sorted = false;  // x has a row for each of the product's rows, rather than for each token.
  // The kernel before is Shrink's, and waited for x before letting its dependents start. So the base product can run
  // beside it, and only the adapters' stages wait.
  bool x_ready = false;
  bool fp8_tokens = false;          // x is rounded to FP8 for the base product. Only with FP8 weights.
  const float* x_scales = nullptr;  // [rows of x][groups], once PrepareTokens has made x pairs of FP8 codes.
  WeightFormat format = WeightFormat::kPlain;
  const void* weight = nullptr;
  const void* scales = nullptr;
  int scale_shift = 0;  // The logarithm of Weight::scale_rows.
  int experts = 1;
  int in = 0;
  int out = 0;  // Columns of y.
  bool gated = false;
  Activation activation;
  const uint16_t* bias = nullptr;  // For each of an expert's weight rows.
  int64_t bias_stride = 0;         // From one expert to the next.
  Adapters adapters;
  void* y = nullptr;
  int64_t y_stride = 0;
  bool y_f32 = false;
  int32_t* next_work = nullptr;  // A zeroed counter from which blocks draw their work. Without one they take turns.
};

constexpr int WeightRowsOf(const Product& p) { return p.gated ? 2 * p.out : p.out; }
constexpr int64_t WeightRowBytes(const Product& p) {
  return p.format == WeightFormat::kPlain ? 2 * int64_t{p.in} : CodeCols(p.format, p.in);
}
// The 16-bit values in a row of x.
constexpr int TokenColumns(const Product& p) { return p.x_scales != nullptr ? p.in / 2 : p.in; }

// Whether every row of a BF16 matrix starts on 16 bytes.
inline bool RowsAligned(const void* data, int64_t stride) {
  return reinterpret_cast<uintptr_t>(data) % 16 == 0 && stride % 8 == 0;
}

// Whether the tensor-core kernels can read the operands. Otherwise only GenericProduct can.
inline bool Aligned(const Product& p) {
  return p.in > 0 && RowsAligned(p.x, p.x_stride) && RowsAligned(p.weight, 0) && WeightRowBytes(p) % 16 == 0 &&
         (p.format != WeightFormat::kMxfp4 || reinterpret_cast<uintptr_t>(p.scales) % 8 == 0) &&
         (!p.gated || p.out % 8 == 0);
}

inline constexpr int kMatvecRows = 8;
inline constexpr int kMatvecRoutes = 32;
inline constexpr int kSmallTileRows = 16;
inline constexpr int kMediumTileRows = 64;
inline constexpr int kLargeTileRows = 128;
inline constexpr int kHugeTileRows = 256;
constexpr int TileWeightRows(int tile_rows) { return tile_rows > kMediumTileRows ? 128 : 64; }

// Any shape, slowly.
void GenericProduct(Context& context, const Product& product);
// Points product.x at a copy in `scratch`, if TiledProduct needs one: shuffled for MXFP4 weights, or quantised.
// Adapters must have read x by then.
void PrepareTokens(Context& context, Scratch& scratch, Product& product);
// wgmma. Each output is summed in one order, whatever the tile size and the other rows. With packed weights a tile has
// at most kLargeTileRows rows.
void TiledProduct(Context& context, const Product& product);
// Dense and plain, at most kMatvecRows rows. Adapters here and in ExpertMatvec have no reducer and no replacements.
void Matvec(Context& context, const Product& product);
// At most kMatvecRows tokens and kMatvecRoutes routes, plain and aligned operands, no biases.
void ExpertMatvec(Context& context, const ExpertsArgs& args, const Adapters& gate_up, const Adapters& down);

// Fills product.adapters.shrunk, from `scratch`, for the rows that have an adapter.
void Shrink(Context& context, Scratch& scratch, Reducer* reduce, Product& product);

struct SortedRoutes {
  Rows rows;
  const int32_t* row_of_route = nullptr;  // -1 for a route that is not on this rank.
  int32_t* work_counters = nullptr;       // Two, zeroed.
};
SortedRoutes SortRoutes(Context& context, Scratch& scratch, const ExpertsArgs& args, int tile_rows);
// Copies each token of args.x, which must be aligned, to its rows of `sorted_x`.
void Spread(Context& context, const ExpertsArgs& args, const SortedRoutes& sorted, const View& sorted_x);
// args.out = (or +=) the weighted sum of each token's rows of `y`, which is BF16 in sorted order.
void Combine(Context& context, const ExpertsArgs& args, const SortedRoutes& sorted, const View& y);

// FusedRoute needs a cluster of 8 blocks, which a small share of a GPU may not hold.
bool CanFuseRoute();
// The router's product and its choice in one kernel. The operands must be aligned.
void FusedRoute(Context& context, const RouteArgs& args);
// The choice alone, from args.logits.
void SelectRoutes(Context& context, const RouteArgs& args);

}  // namespace moiety::cuda
