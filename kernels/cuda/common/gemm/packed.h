// The products that exist only for packed weights. Each is faster than the tiled kernel on the products that it fits,
// takes no adapters, and gives other bits. product.h defines the terms.
#pragma once

#include "kernels/cuda/common/gemm/product.h"

namespace moiety::cuda::MOIETY_TIER {

inline constexpr int kNarrowTileRows = 8;

// Hopper only: an experts' product that satisfies Aligned(), with tiles of at most kSmallTileRows and BF16 tokens. It
// is fastest with tiles of at most kNarrowTileRows.
void NarrowProduct(Context& context, const Product& product);

inline constexpr int kStripRows = 16;
inline constexpr int kMostStripInputs = 3072;

// Whether a product that NarrowProduct could take is better left to StripProduct: its weight is MXFP4, in short rows
// that are not whole cache lines.
inline bool FitsStrips(const Product& p) {
  return p.format == WeightFormat::kMxfp4 && WeightRowBytes(p) % 128 != 0 && p.in <= kMostStripInputs &&
         p.out % kStripRows == 0 && !p.self_gated && Aligned(p) && RowsAligned(p.scales, 0) &&
         RowsAligned(p.bias, p.bias_stride);
}
// Hopper only. It takes the tokens as they are, without PrepareTokens.
void StripProduct(Context& context, const Product& product);

// The weight rows of one piece of BlockFp8Product, whose tiles have kLargeTileRows rows.
inline constexpr int kBlockFp8WeightRows = 2 * kFp8Group;

// Whether a product has FP8 tokens and whole blocks of FP8 weights, and is otherwise as BlockFp8Product needs it.
inline bool FitsBlockFp8(const Product& p) {
  const bool whole_blocks = 1 << p.scale_shift == kFp8Group && (p.out % kFp8Group == 0 || p.rows.tiles == nullptr);
  return p.fp8_tokens && whole_blocks && p.adapters.table == nullptr && !p.self_gated && Aligned(p) && !p.y_f32 &&
         p.out > 0 && p.out % 8 == 0 && RowsAligned(p.y, p.y_stride) && RowsAligned(p.bias, p.bias_stride);
}
// Hopper only: a product whose tokens PrepareTokens has quantised. A gated one writes its outputs as PrepareTokens
// would quantise them: the codes to `y`, two to an element, and the scales to `y_scales`.
void BlockFp8Product(Context& context, const Product& product, float* y_scales = nullptr);

// Writes `rows` rows of a dense FP8 weight, from `first` on, as the nearest BF16 numbers. It must satisfy Aligned().
void DequantiseFp8(Context& context, const Product& product, int first, int rows, uint16_t* values);

}  // namespace moiety::cuda::MOIETY_TIER
