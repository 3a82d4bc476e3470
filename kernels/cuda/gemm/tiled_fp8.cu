// The tiled product's kernels for FP8 weights. Each encoding has a file, so that they compile side by side.
#include "kernels/cuda/gemm/tiled_launch.cuh"

namespace moiety::cuda::MOIETY_TIER {

void TiledFp8Product(Context& context, const Product& product) {
  if (product.fp8_tokens) return LaunchTiled<TileShape<Operands::kFp8Both, 2, kLargeTileRows, 1>>(context, product);
  LaunchOfSize<Operands::kFp8Weights>(context, product);
}

}  // namespace moiety::cuda::MOIETY_TIER
