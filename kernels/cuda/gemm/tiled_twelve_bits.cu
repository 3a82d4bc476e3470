// The tiled product's kernels for 12-bit weights. Each encoding has a file, so that they compile side by side.
#include "kernels/cuda/gemm/tiled_launch.cuh"

namespace moiety::cuda::MOIETY_TIER {

void TiledTwelveBitProduct(Context& context, const Product& product) {
  LaunchOfSize<Operands::kTwelveBitWeights>(context, product);
}

}  // namespace moiety::cuda::MOIETY_TIER
