// Chooses the kernels and tile sizes for each call of Linear, Route and Experts. product.h defines the terms.
//
// - Up to 8 tokens (one with MXFP4) take the matrix-vector kernels, which only have to stream the weights.
// - Larger dense BF16 products without adapters take cuBLASLt.
// - The rest take the tiled kernel, after Shrink if they have adapters, or the generic kernel if they are not aligned.
//
// Experts on the tiled kernel is four steps: sort the routes, the gate and up product, the down product, and combine.
#include "kernels/cuda/gemm/gemm.h"

#include <algorithm>
#include <bit>
#include <limits>

#include "kernels/cuda/gemm/blas.h"
#include "kernels/cuda/gemm/product.h"

namespace moiety::cuda {
namespace {

// Our own kernels load weights while earlier kernels finish, which cuBLASLt cannot. It is faster once the tokens need
// several tiles.
constexpr int kMostRowsWithoutBlas = 16;
constexpr int kMostRowsOfFusedRouter = 128;
constexpr int kLeastWidthToSpread = 2048;

const uint16_t* Bf16Values(const View& view) {
  MOIETY_CHECK(!view || view.dtype == DType::kBF16, "the GPU cannot read ", NameOf(view.dtype), " biases");
  return view.as<uint16_t>();
}

Adapters AdaptersOf(const LoraArgs& lora, const Weight& weight) {
  if (!lora) return {};
  MOIETY_CHECK(lora.slots <= std::numeric_limits<int16_t>::max(), lora.slots, " adapter slots");
  return {
      .table = lora.table,
      .token_slots = lora.row_slots,
      .slots = lora.slots,
      .experts = lora.matrices > 0 ? lora.matrices : static_cast<int>(weight.count),
      .parts = lora.parts,
      .part_begin = {lora.part_begin[0], lora.part_begin[1], lora.part_begin[2]},
      .max_rank = static_cast<int>(RoundUp(lora.max_rank, kLoraRankAlignment)),
      .replaces = lora.replaces,
  };
}

Product ProductOf(const View& x, const Weight& weight, const View& bias, const LoraArgs& lora, const View& y) {
  MOIETY_CHECK(weight.values.elements() == 0 || weight.float_type() == DType::kBF16, "the GPU cannot read ",
               NameOf(weight.float_type()), " weights");
  MOIETY_CHECK(!weight.packed() || !lora.replaces, "a packed weight cannot be replaced");
  return {
      .x = x.as<uint16_t>(),
      .x_stride = x.stride,
      .format = weight.format(),
      .weight = weight.values.data,
      .scales = weight.scales.data,
      .scale_shift = std::countr_zero(static_cast<unsigned>(weight.scale_rows)),
      .experts = static_cast<int>(weight.count),
      .in = static_cast<int>(x.cols),
      .out = static_cast<int>(y.cols),
      .bias = Bf16Values(bias),
      .bias_stride = bias.stride,
      .adapters = AdaptersOf(lora, weight),
      .y = y.data,
      .y_stride = y.stride,
      .y_f32 = y.dtype == DType::kF32,
  };
}

// Chooses the tile size of a dense product. Tiles of few rows spread a small product over more multiprocessors, but
// each reads the weights from L2 again.
Rows DenseRows(int count, const Weight& weight, int multiprocessors) {
  const int64_t outputs = weight.out();
  const auto too_narrow = [&](int rows) {
    const int64_t blocks = CeilDiv(count, rows) * CeilDiv(outputs, TileWeightRows(rows));
    return rows < count && blocks > (rows == kSmallTileRows ? multiprocessors / 2 : multiprocessors);
  };
  int tile_rows = kSmallTileRows;
  if (!weight.packed()) {
    while (tile_rows < kHugeTileRows && too_narrow(tile_rows)) tile_rows *= 2;
  } else if (count > tile_rows &&
             CeilDiv(count, tile_rows) * CeilDiv(outputs, TileWeightRows(tile_rows)) > multiprocessors) {
    tile_rows = kLargeTileRows;
  }
  return {.count = count, .tile_rows = tile_rows, .max_tiles = static_cast<int>(CeilDiv(count, tile_rows))};
}

// The rows in a tile of an experts' product: enough that most experts need only one tile, so that their weights are
// read once.
int ExpertTileRows(const ExpertsArgs& args) {
  const int64_t each = args.routes.slots.elements() / std::max<int64_t>({args.total_slots, args.gate_up.count, 1});
  if (args.gate_up.packed() || args.down.packed())
    return each <= kSmallTileRows * 3 / 4 ? kSmallTileRows : kLargeTileRows;
  if (each <= kSmallTileRows / 2) return kSmallTileRows;
  if (each <= kMediumTileRows * 3 / 4) return kMediumTileRows;
  return each <= kLargeTileRows * 3 / 4 ? kLargeTileRows : kHugeTileRows;
}

bool FitsMatvec(const LoraArgs& lora) { return !lora || (lora.reduce == nullptr && !lora.replaces); }

// Each block of the matrix-vector kernels copies the tokens beside its 16 weight rows. Eight tokens are twice the bytes
// of those rows in MXFP4, and the tiled kernel is then faster.
int MostMatvecRows(const Weight& weight) { return weight.format() == WeightFormat::kMxfp4 ? 1 : kMatvecRows; }

bool FitsMatvec(const ExpertsArgs& args) {
  const int64_t routes = args.routes.slots.elements();
  if (args.x.rows > MostMatvecRows(args.down) || routes == 0 || routes > kMatvecRoutes || args.accumulate) return false;
  const Product gate_up = ProductOf(args.x, args.gate_up, args.gate_up_bias, {}, {});
  Product down = ProductOf({}, args.down, args.down_bias, {}, {});
  down.in = static_cast<int>(args.down.in());
  return FitsMatvec(args.gate_up_lora) && FitsMatvec(args.down_lora) && gate_up.format == down.format &&
         Aligned(gate_up) && Aligned(down);
}

View TakeMatrix(Scratch& scratch, int64_t rows, int64_t cols) {
  const int64_t stride = RoundUp(cols, 8);
  return {scratch.Take<uint16_t>(rows * stride), DType::kBF16, rows, cols, stride};
}

// When deterministic, only the tiled and the generic kernel run, since they sum in the same order at every batch size.
class CudaGemm final : public Gemm {
 public:
  CudaGemm(Context& context, const BackendOptions& options)
      : context_(context), options_(options), fuse_route_(!options.deterministic && CanFuseRoute()), blas_(context) {}

  void Linear(const LinearArgs& args) override {
    if (args.x.rows == 0 || !context_.ok()) return;
    const int rows = static_cast<int>(args.x.rows);
    Product product = ProductOf(args.x, args.weight, args.bias, args.lora, args.out);
    product.rows = DenseRows(rows, args.weight, context_.multiprocessors());
    if (!options_.deterministic && Aligned(product) && product.out > 0) {
      if (rows <= MostMatvecRows(args.weight) && FitsMatvec(args.lora)) return Matvec(context_, product);
      if (rows > kMostRowsWithoutBlas && !args.lora && !args.weight.packed() && blas_.Multiply(product)) return;
    }
    Multiply(product, rows, args.lora.reduce);
  }

  void Route(const RouteArgs& args) override {
    if (args.logits.rows == 0) return;
    if (args.weight) {
      if (fuse_route_ && args.x.rows <= kMostRowsOfFusedRouter && !args.weight.packed() &&
          Aligned(ProductOf(args.x, args.weight, {}, {}, args.logits))) {
        return FusedRoute(context_, args);
      }
      Linear({.x = args.x, .weight = args.weight, .out = args.logits});
    }
    SelectRoutes(context_, args);
  }

  void Experts(const ExpertsArgs& args) override {
    if (args.x.rows == 0 || !context_.ok()) return;
    if (!options_.deterministic && FitsMatvec(args)) {
      return ExpertMatvec(context_, args, AdaptersOf(args.gate_up_lora, args.gate_up),
                          AdaptersOf(args.down_lora, args.down));
    }
    Scratch scratch(context_);
    const SortedRoutes sorted = SortRoutes(context_, scratch, args, ExpertTileRows(args));
    const View activations = TakeMatrix(scratch, sorted.rows.count, args.down.in());
    const View y = TakeMatrix(scratch, sorted.rows.count, args.out.cols);

    Product gate_up = ProductOf(args.x, args.gate_up, args.gate_up_bias, args.gate_up_lora, activations);
    gate_up.rows = sorted.rows;
    gate_up.gated = true;
    gate_up.activation = args.activation;
    if (sorted.rows.tile_rows == kHugeTileRows && Aligned(gate_up) && gate_up.out >= kLeastWidthToSpread) {
      // Each token is read once for every tile of outputs. With this many, it pays to copy the tokens into sorted
      // order, where TMA can load them. `y` is free until the down product.
      Spread(context_, args, sorted, y);
      gate_up.x = y.as<uint16_t>();
      gate_up.x_stride = y.stride;
      gate_up.x_sorted = true;
    }
    gate_up.next_work = sorted.work_counters;
    Multiply(gate_up, args.x.rows, args.gate_up_lora.reduce);

    Product down = ProductOf(activations, args.down, args.down_bias, args.down_lora, y);
    down.rows = sorted.rows;
    down.rows.settled = gate_up.out > 0;
    down.x_sorted = true;
    down.next_work = sorted.work_counters + 1;
    Multiply(down, args.x.rows, args.down_lora.reduce);
    Combine(context_, args, sorted, y);
  }

 private:
  void Multiply(Product product, int64_t tokens, Reducer* reduce) {
    product.fp8_tokens = product.format == WeightFormat::kFp8 && options_.QuantisesActivations(tokens);
    Scratch scratch(context_);
    if (product.adapters.table != nullptr) Shrink(context_, scratch, reduce, product);
    if (product.out == 0 || !context_.ok()) return;
    if (Aligned(product)) {
      PrepareTokens(context_, scratch, product);
      TiledProduct(context_, product);
    } else {
      GenericProduct(context_, product);
    }
  }

  Context& context_;
  BackendOptions options_;
  bool fuse_route_;
  Blas blas_;
};

}  // namespace

StatusOr<std::unique_ptr<Gemm>> Gemm::Create(Context& context, const BackendOptions& options) {
  std::unique_ptr<Gemm> gemm = std::make_unique<CudaGemm>(context, options);
  if (!context.ok()) return absl::InternalError(context.error());
  return gemm;
}

}  // namespace moiety::cuda
