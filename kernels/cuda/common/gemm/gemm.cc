// Chooses the kernels and tile sizes for each call of Linear, Route and Experts. product.h defines the terms.
//
// - Up to 8 tokens (one with 4-bit weights) take the matrix-vector kernels, if they fit in shared memory.
// - On Hopper, dense products take the clustered kernel unless the weight is large:
//   - in FP8, up to 64 rows;
//   - in BF16, up to 256 rows, or 512 with adapters or with a weight as small as a router's.
// - Other dense BF16 products without adapters take cuBLASLt.
// - Some products with packed weights have kernels of their own, which packed.h lists.
// - The rest take the tiled kernel, after Shrink if they have adapters, or the generic kernel if they are not aligned.
//
// Experts on the tiled kernel is four steps: sort the routes, the gate and up product, the down product, and combine.
#include "kernels/cuda/common/gemm/gemm.h"

#include <algorithm>
#include <bit>
#include <limits>

#include "kernels/cuda/common/gemm/blas.h"
#include "kernels/cuda/common/gemm/clustered.h"
#include "kernels/cuda/common/gemm/matvec.h"
#include "kernels/cuda/common/gemm/packed.h"
#include "kernels/cuda/common/gemm/prefetch.h"
#include "kernels/cuda/common/gemm/product.h"
#include "kernels/cuda/common/gemm/route.h"
#include "kernels/cuda/common/ops.h"
#include "kernels/cuda/common/sharing.h"
#include "kernels/cuda/common/tier.h"
#include "kernels/cuda/device.h"

namespace moiety::cuda::MOIETY_TIER {
namespace {

// Our own kernels load weights while earlier kernels finish, which cuBLASLt cannot. It is faster once the tokens need
// several tiles.
constexpr int kMostRowsWithoutBlas = 16;
constexpr int kLeastSplitInputs = 512;
// With more, adapters or packed weights are faster after a sort.
constexpr int kMostCostlyMatvecRoutes = 32;
constexpr int kMostRowsOfFusedRouter = 128;
constexpr int kLeastWidthToSpread = 2048;
constexpr int64_t kMostWeightsOfShortProduct = 32 << 20;
constexpr int kLeastRowsToDequantise = 2048;
constexpr int64_t kMostDequantisedWeights = 32 << 20;  // At one time.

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
      .part_begin = {lora.part_begin[0], lora.part_begin[1], lora.part_begin[2], lora.part_begin[3]},
      .max_rank = static_cast<int>(RoundUp(lora.max_rank, kLoraRankAlignment)),
      .replaces = lora.replaces,
  };
}

Product ProductOf(const Gpu& gpu, const View& x, const Weight& weight, const View& bias, const LoraArgs& lora,
                  const View& y) {
  MOIETY_CHECK(weight.values.elements() == 0 || weight.float_type() == DType::kBF16, "the GPU cannot read ",
               NameOf(weight.float_type()), " weights");
  MOIETY_CHECK(!weight.packed() || !lora.replaces, "a packed weight cannot be replaced");
  const std::optional<TwelveBitValues> twelve_bits = gpu.FindTwelveBits(weight.values);
  MOIETY_CHECK(!twelve_bits || (twelve_bits->whole_blocks() && weight.out() % kTwelveBitRows == 0),
               "a 12-bit weight must be whole blocks");
  return {
      .x = x.as<uint16_t>(),
      .x_stride = x.stride,
      .format = weight.format(),
      .twelve_bits = twelve_bits.has_value(),
      .weight = twelve_bits ? twelve_bits->blocks + TwelveBitBytes(twelve_bits->first / weight.in(), weight.in())
                            : weight.values.data,
      .scales = weight.scales.data,
      .scale_shift = std::countr_zero(static_cast<unsigned>(weight.scale_rows)),
      .experts = static_cast<int>(weight.count),
      .in = static_cast<int>(weight.in()),
      .out = static_cast<int>(y.cols),
      .bias = Bf16Values(bias),
      .bias_stride = bias.stride,
      .adapters = AdaptersOf(lora, weight),
      .y = y.data,
      .y_stride = y.stride,
      .y_f32 = y.dtype == DType::kF32,
  };
}

// Chooses the tile size and the splits of a dense product of `count` rows, so that it spreads over the multiprocessors.
void TileDenseProduct(int count, int multiprocessors, bool may_split, Product& p) {
  const auto tiles = [&](int rows) { return CeilDiv(count, rows) * CeilDiv(p.out, TileWeightRows(rows)); };
  int rows = kSmallTileRows;
  if (p.fp8_tokens) {
    rows = kLargeTileRows;
  } else if (may_split && p.in >= 2 * kLeastSplitInputs) {
    // Tiles of few rows would each unpack the weights again, so the inputs are split instead.
    while (rows < std::min(count, kLargeTileRows)) rows *= 2;
    if (rows < count && tiles(kHugeTileRows) >= multiprocessors * 3 / 4) rows = kHugeTileRows;
  } else {
    // Tiles of few rows each read the weights from L2 again.
    const auto too_many = [&] {
      return tiles(rows) > (rows == kSmallTileRows ? multiprocessors / 2 : multiprocessors);
    };
    while (rows < std::min(count, kHugeTileRows) && too_many()) rows *= 2;
  }
  p.rows = {.count = count, .tile_rows = rows, .max_tiles = static_cast<int>(CeilDiv(count, rows))};
  if (may_split && p.out > 0) {
    const int64_t room = multiprocessors * (rows <= kMediumTileRows ? 2 : 1);
    p.splits = std::max(1, static_cast<int>(std::min<int64_t>(room / tiles(rows), p.in / kLeastSplitInputs)));
  }
}

int64_t RoutesPerExpert(const ExpertsArgs& args) {
  return args.routes.slots.elements() / std::max<int64_t>({args.total_slots, args.gate_up.count, 1});
}

// The rows in a tile of an experts' product: enough that most experts need only one tile, so that their weights are
// read once.
int ExpertTileRows(const ExpertsArgs& args, bool fp8_tokens, bool twelve_bits, bool may_be_narrow) {
  const int64_t each = RoutesPerExpert(args);
  if (fp8_tokens) return kLargeTileRows;
  const bool narrow = may_be_narrow && HasFourBits(args.down.format()) && !args.gate_up_lora && !args.down_lora;
  if (narrow && each < kNarrowTileRows / 2) return kNarrowTileRows;
  if (each <= kSmallTileRows * (args.down.packed() ? 3 : 2) / 4) return kSmallTileRows;
  if (kHopper && twelve_bits && each <= kTileRowStep * 5 / 8) return kTileRowStep;
  if (each <= kMediumTileRows * 3 / 4) return kMediumTileRows;
  return each <= kLargeTileRows * 3 / 4 ? kLargeTileRows : kHugeTileRows;
}

bool FitsMatvec(const LoraArgs& lora) { return !lora || (lora.reduce == nullptr && !lora.replaces); }

// With 4-bit weights the matrix-vector kernels are bound by their instructions, not by memory.
int MostMatvecRows(const Weight& weight) { return HasFourBits(weight.format()) ? 1 : kMatvecRows; }

bool FitsMatvec(const ExpertsArgs& args) {
  const int64_t routes = args.routes.slots.elements();
  const bool costly = args.gate_up_lora || args.down_lora || args.down.packed();
  const int most_routes = costly ? kMostCostlyMatvecRoutes : kMatvecRoutes;
  if (args.x.rows > MostMatvecRows(args.down) || routes == 0 || routes > most_routes || args.accumulate) return false;
  return FitsMatvec(args.gate_up_lora) && FitsMatvec(args.down_lora);
}

void TiledProduct(Context& context, const Product& product) {
  switch (EncodingOf(product)) {
    case Encoding::kBf16:
      return TiledBf16Product(context, product);
    case Encoding::kTwelveBits:
      return TiledTwelveBitProduct(context, product);
    case Encoding::kFp8:
      return TiledFp8Product(context, product);
    case Encoding::kMxfp4:
      return TiledMxfp4Product(context, product);
    case Encoding::kInt4:
      return TiledInt4Product(context, product);
  }
}

View TakeMatrix(Scratch& scratch, int64_t rows, int64_t cols) {
  const int64_t stride = RoundUp(cols, 8);
  return {scratch.Take<uint16_t>(rows * stride), DType::kBF16, rows, cols, stride};
}

// When deterministic, only the tiled and the generic kernel run, since they sum in the same order at every batch size.
class CudaGemm final : public Gemm {
 public:
  CudaGemm(Context& context, const Gpu& gpu, const BackendOptions& options)
      : context_(context),
        gpu_(gpu),
        options_(options),
        fuse_route_(!options.deterministic && CanFuseRoute(context)),
        matvec_gpu_(context, options.sharers),
        blas_(context) {}

  void Linear(const LinearArgs& args) override {
    if (args.x.rows == 0 || !context_.ok()) return;
    const int rows = static_cast<int>(args.x.rows);
    const bool is_small = args.weight.out() * args.weight.in() <= kMostWeightsOfShortProduct;
    const GridShare share(context_, is_small && rows <= kMediumTileRows ? options_.sharers : 1);
    Product product = ProductOf(gpu_, args.x, args.weight, args.bias, args.lora, args.out);
    product.fp8_tokens = QuantisesTokens(args.weight, rows);
    TileDenseProduct(rows, context_.multiprocessors(), !options_.deterministic, product);
    const bool any_order = !options_.deterministic && Aligned(product) && product.out > 0;
    if (any_order && rows <= MostMatvecRows(args.weight) && FitsMatvec(args.lora) &&
        Matvec(context_, matvec_gpu_, product, args.norm))
      return;
    if (args.norm != nullptr) Norm(context_, *args.norm);
    if (any_order) {
      if constexpr (kHopper) {
        if (is_small && FitsClusters(context_, product)) {
          Scratch scratch(context_);
          if (args.lora) Shrink(context_, scratch, args.lora.reduce, product);
          return ClusteredProduct(context_, product);
        }
      }
      const bool plain = EncodingOf(product) == Encoding::kBf16 && !args.lora;
      if (plain && rows > kMostRowsWithoutBlas && blas_.Multiply(product)) return;
      const bool fp8_weights = product.format == WeightFormat::kFp8 && !product.fp8_tokens && !args.lora;
      if (fp8_weights && rows >= kLeastRowsToDequantise && MultiplyDequantised(product)) return;
    }
    Multiply(product, args.lora.reduce);
  }

  void Route(const RouteArgs& args) override {
    if (args.logits.rows == 0) return;
    MOIETY_CHECK(args.logits.cols <= kMostRoutedExperts, "a GPU cannot route among ", args.logits.cols, " experts");
    if (args.weight) {
      const Product product = ProductOf(gpu_, args.x, args.weight, {}, {}, args.logits);
      if (fuse_route_ && EncodingOf(product) == Encoding::kBf16 && Aligned(product) &&
          RowsAligned(args.gate_weight.values.data, 0)) {
        if constexpr (kHopper) {
          if (FitsNormRoute(args)) return NormRoute(context_, args);
        }
        if (args.x.rows <= kMostRowsOfFusedRouter) return FusedRoute(context_, args);
      }
      Linear({.x = args.x, .weight = args.weight, .out = args.logits, .norm = args.norm});
    } else if (args.norm != nullptr) {
      Norm(context_, *args.norm);
    }
    // When deterministic, the gate's logits need the bits that they get in a step with adapters.
    const bool aligned =
        RowsAligned(args.x.data, args.x.stride) && RowsAligned(args.gate_weight.values.data, args.x.cols);
    if (!args.gate_weight || (aligned && !options_.deterministic)) return SelectRoutes(context_, args);
    Linear({.x = args.x, .weight = args.gate_weight, .out = args.gate_logits});
    RouteArgs multiplied = args;
    multiplied.gate_weight = {};
    SelectRoutes(context_, multiplied);
  }

  void Experts(const ExpertsArgs& args) override {
    if (args.x.rows == 0 || !context_.ok()) return;
    if (!options_.deterministic && !args.each_route && FitsMatvec(args)) {
      const Product gate_up = ProductOf(gpu_, args.x, args.gate_up, args.gate_up_bias, args.gate_up_lora, {});
      const Product down = ProductOf(gpu_, {}, args.down, args.down_bias, args.down_lora, args.out);
      if (Aligned(gate_up) && Aligned(down) && ExpertMatvec(context_, matvec_gpu_, args, gate_up, down)) return;
    }
    const bool fp8_tokens = QuantisesTokens(args.gate_up, args.x.rows) || QuantisesTokens(args.down, args.x.rows);
    Scratch scratch(context_);
    const bool twelve_bits = gpu_.FindTwelveBits(args.gate_up.values).has_value();
    const int tile_rows = ExpertTileRows(args, fp8_tokens, twelve_bits, MayBeNarrow());
    const SortedRoutes sorted = SortRoutes(context_, scratch, args, tile_rows);
    if constexpr (kHopper) {
      // With a few routes for each expert, the first are likely to be used, and memory is idle until the sort ends.
      const int64_t each = RoutesPerExpert(args);
      if (each >= 1 && each <= kTileRowStep && options_.sharers == 1) {
        PrefetchWeights(context_, ProductOf(gpu_, args.x, args.gate_up, {}, {}, {}), args.gate_up.values.rows);
      }
    }
    const View activations = TakeMatrix(scratch, sorted.rows.count, args.down.in());
    const View y = TakeMatrix(scratch, sorted.rows.count, args.out.cols);

    Product gate_up = ProductOf(gpu_, args.x, args.gate_up, args.gate_up_bias, args.gate_up_lora, activations);
    gate_up.fp8_tokens = QuantisesTokens(args.gate_up, args.x.rows);
    gate_up.rows = sorted.rows;
    gate_up.self_gated = args.gate_up.out() == args.down.in();
    gate_up.gated = !gate_up.self_gated;
    gate_up.activation = args.activation;
    if (sorted.rows.tile_rows == kHugeTileRows && Aligned(gate_up) && gate_up.out >= kLeastWidthToSpread &&
        !HasFourBits(gate_up.format)) {
      // Each token is read once for every tile of outputs. With this many, it pays to copy the tokens into sorted
      // order, where TMA can load them. `y` is free until the down product.
      Spread(context_, args, sorted, y);
      gate_up.x = y.as<uint16_t>();
      gate_up.x_stride = y.stride;
      gate_up.x_sorted = true;
    }
    // With few rows two blocks share a multiprocessor, so two ranks' grids fill the GPU, and hide each other's start.
    const GridShare share(context_, sorted.rows.tile_rows <= kMediumTileRows ? options_.sharers / 2 : 1);
    gate_up.next_work = sorted.work_counters;

    Product down = ProductOf(gpu_, activations, args.down, args.down_bias, args.down_lora, y);
    down.fp8_tokens = QuantisesTokens(args.down, args.x.rows);
    down.rows = sorted.rows;
    down.rows.settled = gate_up.out > 0;
    down.x_sorted = true;
    down.next_work = sorted.work_counters + 1;
    if (TakesBlockFp8(gate_up) && TakesBlockFp8(down)) {
      MultiplyBlockFp8(gate_up, down);
    } else {
      gate_up.y_shuffled = down.x_prepared = CanShuffleBetween(gate_up, down);
      Multiply(gate_up, args.gate_up_lora.reduce);
      Multiply(down, args.down_lora.reduce);
    }
    Combine(context_, args, sorted, y);
  }

 private:
  bool QuantisesTokens(const Weight& weight, int64_t tokens) const {
    return weight.format() == WeightFormat::kFp8 && options_.QuantisesActivations(tokens);
  }

  bool MayBeNarrow() const { return kHopper && !options_.deterministic; }

  bool TakesNarrow(const Product& p) const {
    return MayBeNarrow() && p.format != WeightFormat::kPlain && p.rows.tiles != nullptr &&
           p.rows.tile_rows <= kSmallTileRows && p.adapters.table == nullptr;
  }

  bool TakesStrips(const Product& p) const { return TakesNarrow(p) && FitsStrips(p); }

  // Its pieces are twice as large as the tiled kernel's, so a small dense product would leave multiprocessors idle.
  bool TakesBlockFp8(const Product& p) const {
    const int64_t pieces = p.rows.max_tiles * CeilDiv(p.out, kBlockFp8WeightRows);
    return kHopper && !options_.deterministic && FitsBlockFp8(p) &&
           (p.rows.tiles != nullptr || 2 * pieces > context_.multiprocessors());
  }

  // Whether the first product can save the second its PrepareTokens. Adapters read their inputs in the usual order.
  bool CanShuffleBetween(const Product& gate_up, const Product& down) const {
    const auto shuffles = [&](const Product& p) { return HasFourBits(p.format) && Aligned(p) && !TakesStrips(p); };
    return kHopper && gate_up.gated && shuffles(gate_up) && shuffles(down) && down.adapters.table == nullptr;
  }

  // Both products of the experts. The activations go from one to the other as FP8 codes.
  void MultiplyBlockFp8(Product gate_up, Product down) {
    if constexpr (kHopper) {
      Scratch scratch(context_);
      auto* scales = scratch.Take<float>(int64_t{down.rows.count} * down.in / kFp8Group);
      down.x_scales = scales;
      gate_up.y_stride = down.x_stride = down.in / 2;
      PrepareTokens(context_, scratch, gate_up);
      BlockFp8Product(context_, gate_up, scales);
      BlockFp8Product(context_, down);
    }
  }

  // Gives cuBLASLt a dense FP8 weight as BF16, a slab of rows at a time. Returns false if it has no kernel for one.
  bool MultiplyDequantised(const Product& p) {
    const int64_t slabs = CeilDiv(int64_t{p.out} * p.in, kMostDequantisedWeights);
    const int slab_rows = static_cast<int>(RoundUp(CeilDiv(p.out, slabs), kFp8Group));
    Scratch scratch(context_);
    auto* values = scratch.Take<uint16_t>(int64_t{slab_rows} * p.in);
    for (int first = 0; first < p.out; first += slab_rows) {
      Product slab = p;
      slab.weight = values;
      slab.out = std::min(slab_rows, p.out - first);
      if (p.bias != nullptr) slab.bias += first;
      slab.y = static_cast<char*>(p.y) + first * (p.y_f32 ? sizeof(float) : sizeof(uint16_t));
      DequantiseFp8(context_, p, first, slab.out, values);
      if (!blas_.Multiply(slab)) return false;
    }
    return true;
  }

  void Multiply(Product product, Reducer* reduce) {
    Scratch scratch(context_);
    if (product.adapters.table != nullptr) Shrink(context_, scratch, reduce, product);
    if (product.out == 0 || !context_.ok()) return;
    if (Aligned(product)) {
      if constexpr (kHopper) {
        if (TakesStrips(product)) return StripProduct(context_, product);
      }
      PrepareTokens(context_, scratch, product);
      if constexpr (kHopper) {
        if (TakesNarrow(product)) return NarrowProduct(context_, product);
        if (product.rows.tiles == nullptr && TakesBlockFp8(product)) return BlockFp8Product(context_, product);
      }
      TiledProduct(context_, product);
    } else {
      GenericProduct(context_, product);
    }
  }

  Context& context_;
  const Gpu& gpu_;
  BackendOptions options_;
  bool fuse_route_;
  MatvecGpu matvec_gpu_;
  Blas blas_;
};

}  // namespace

StatusOr<std::unique_ptr<Gemm>> Gemm::Create(Context& context, const Gpu& gpu, const BackendOptions& options) {
  std::unique_ptr<Gemm> gemm = std::make_unique<CudaGemm>(context, gpu, options);
  if (!context.ok()) return absl::InternalError(context.error());
  return gemm;
}

}  // namespace moiety::cuda::MOIETY_TIER
