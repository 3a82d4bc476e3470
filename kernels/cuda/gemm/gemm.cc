// Chooses the kernels for each call.
#include "kernels/cuda/gemm/gemm.h"

#include <algorithm>
#include <limits>

#include "kernels/cuda/gemm/blas.h"
#include "kernels/cuda/gemm/product.h"

namespace moiety::cuda {
namespace {

// Our own kernels load weights while earlier ones finish; the library is faster once the tokens need several tiles.
constexpr int kMostRowsWithoutBlas = 16;
constexpr int kMostRowsOfFusedRouter = 128;
constexpr int kLeastWidthToSpread = 2048;

const uint16_t* Bf16Values(const Weight& weight) {
  MOIETY_CHECK(weight.values.dtype == DType::kBF16, "the GPU cannot read ", NameOf(weight.values.dtype), " weights");
  return weight.values.as<uint16_t>();
}

Adapters AdaptersOf(const LoraArgs& lora) {
  if (!lora) return {};
  MOIETY_CHECK(lora.slots <= std::numeric_limits<int16_t>::max(), lora.slots, " adapter slots");
  return {
      .table = lora.table,
      .token_slots = lora.row_slots,
      .slots = lora.slots,
      .parts = lora.parts,
      .part_begin = {lora.part_begin[0], lora.part_begin[1], lora.part_begin[2]},
      .max_rank = static_cast<int>(RoundUp(lora.max_rank, kLoraRankAlignment)),
      .replaces = lora.replaces,
  };
}

Product ProductOf(const View& x, const Weight& weight, const LoraArgs& lora, const View& y) {
  return {
      .x = x.as<uint16_t>(),
      .x_stride = x.stride,
      .weight = Bf16Values(weight),
      .experts = static_cast<int>(weight.count),
      .in = static_cast<int>(x.cols),
      .out = static_cast<int>(y.cols),
      .adapters = AdaptersOf(lora),
      .y = y.data,
      .y_stride = y.stride,
      .y_f32 = y.dtype == DType::kF32,
  };
}

// Narrow tiles spread a small product over more multiprocessors, but each reads the weights from L2 again.
Rows DenseRows(int count, int outputs, int multiprocessors) {
  const auto too_narrow = [&](int rows) {
    const int64_t blocks = CeilDiv(count, rows) * CeilDiv(outputs, TileWeightRows(rows));
    return rows < count && blocks > (rows == kSmallTileRows ? multiprocessors / 2 : multiprocessors);
  };
  int tile_rows = kSmallTileRows;
  while (tile_rows < kHugeTileRows && too_narrow(tile_rows)) tile_rows *= 2;
  return {.count = count, .tile_rows = tile_rows, .max_tiles = static_cast<int>(CeilDiv(count, tile_rows))};
}

// Wide enough that most experts need one tile, so that their weights are read once.
int ExpertTileRows(const ExpertsArgs& args) {
  const int64_t each = args.routes.slots.elements() / std::max<int64_t>({args.total_slots, args.gate_up.count, 1});
  if (each <= kSmallTileRows / 2) return kSmallTileRows;
  if (each <= kMediumTileRows * 3 / 4) return kMediumTileRows;
  return each <= kLargeTileRows * 3 / 4 ? kLargeTileRows : kHugeTileRows;
}

bool FitsMatvec(const ExpertsArgs& args) {
  const int64_t routes = args.routes.slots.elements();
  return !args.gate_up_lora && !args.down_lora && args.x.rows <= kMatvecRows && routes > 0 && routes <= kMatvecRoutes &&
         args.down.in() > 0 && RowsAligned(args.x.data, args.x.stride) &&
         RowsAligned(Bf16Values(args.gate_up), args.x.cols) && RowsAligned(Bf16Values(args.down), args.down.in());
}

View TakeMatrix(Scratch& scratch, int64_t rows, int64_t cols) {
  const int64_t stride = RoundUp(cols, 8);
  return {scratch.Take<uint16_t>(rows * stride), DType::kBF16, rows, cols, stride};
}

// When deterministic, only kernels whose sums have one order at every batch size run: the tiled and the generic one.
class CudaGemm final : public Gemm {
 public:
  CudaGemm(Context& context, bool deterministic)
      : context_(context),
        deterministic_(deterministic),
        fuse_route_(!deterministic && CanFuseRoute()),
        blas_(context) {}

  void Linear(const LinearArgs& args) override {
    if (args.x.rows == 0 || !context_.ok()) return;
    const int rows = static_cast<int>(args.x.rows);
    Product product = ProductOf(args.x, args.weight, args.lora, args.out);
    product.rows = DenseRows(rows, product.out, context_.multiprocessors());
    product.bias = args.bias.as<uint16_t>();
    if (!deterministic_ && !args.lora && Aligned(product) && product.out > 0) {
      if (rows <= kMatvecRows) return Matvec(context_, product);
      if (rows > kMostRowsWithoutBlas && blas_.Multiply(product)) return;
    }
    Multiply(product, args.lora.reduce);
  }

  void Route(const RouteArgs& args) override {
    if (args.logits.rows == 0) return;
    if (args.weight) {
      if (fuse_route_ && args.x.rows <= kMostRowsOfFusedRouter &&
          Aligned(ProductOf(args.x, args.weight, {}, args.logits))) {
        return FusedRoute(context_, args);
      }
      Linear({.x = args.x, .weight = args.weight, .out = args.logits});
    }
    SelectRoutes(context_, args);
  }

  void Experts(const ExpertsArgs& args) override {
    if (args.x.rows == 0 || !context_.ok()) return;
    MOIETY_CHECK(!args.gate_up_bias && !args.down_bias && !args.accumulate && args.activation.limit > 1e38F,
                 "the GPU has no experts with biases, clamps or a second pool");
    if (!deterministic_ && FitsMatvec(args)) return ExpertMatvec(context_, args);
    Scratch scratch(context_);
    const SortedRoutes sorted = SortRoutes(context_, scratch, args, ExpertTileRows(args));
    const View activations = TakeMatrix(scratch, sorted.rows.count, args.down.in());
    const View y = TakeMatrix(scratch, sorted.rows.count, args.out.cols);

    Product gate_up = ProductOf(args.x, args.gate_up, args.gate_up_lora, activations);
    gate_up.rows = sorted.rows;
    gate_up.gated = true;
    if (sorted.rows.tile_rows == kHugeTileRows && Aligned(gate_up) && gate_up.out >= kLeastWidthToSpread) {
      // Each row is read so often that a copy in sorted order, which tensor maps can reach, pays for itself.
      Spread(context_, args, sorted, y);
      gate_up.x = y.as<uint16_t>();
      gate_up.x_stride = y.stride;
      gate_up.x_sorted = true;
    }
    gate_up.next_work = sorted.work_counters;
    Multiply(gate_up, args.gate_up_lora.reduce);

    Product down = ProductOf(activations, args.down, args.down_lora, y);
    down.rows = sorted.rows;
    down.rows.settled = gate_up.out > 0;
    down.x_sorted = true;
    down.next_work = sorted.work_counters + 1;
    Multiply(down, args.down_lora.reduce);
    Combine(context_, args, sorted, y);
  }

 private:
  void Multiply(Product product, Reducer* reduce) {
    Scratch scratch(context_);
    if (product.adapters.table != nullptr) Shrink(context_, scratch, reduce, product);
    if (product.out == 0 || !context_.ok()) return;
    if (Aligned(product)) {
      TiledProduct(context_, product);
    } else {
      GenericProduct(context_, product);
    }
  }

  Context& context_;
  bool deterministic_;
  bool fuse_route_;
  Blas blas_;
};

}  // namespace

StatusOr<std::unique_ptr<Gemm>> Gemm::Create(Context& context, const BackendOptions& options) {
  std::unique_ptr<Gemm> gemm = std::make_unique<CudaGemm>(context, options.deterministic);
  if (!context.ok()) return absl::InternalError(context.error());
  return gemm;
}

}  // namespace moiety::cuda
