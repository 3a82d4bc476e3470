// The tiled product's kernels for FP8 weights. Each encoding has a file, so that they compile side by side.
#include "kernels/cuda/sm90/tiled_launch.cuh"

namespace moiety::cuda::sm90 {

void TiledFp8Product(Context& context, const Product& product) {
  if (product.fp8_tokens) return LaunchTiled<TileShape<Operands::kFp8Both, 2, kLargeTileRows, 1>>(context, product);
  LaunchOfSize<Operands::kFp8Weights>(context, product);
}

}  // namespace moiety::cuda::sm90
