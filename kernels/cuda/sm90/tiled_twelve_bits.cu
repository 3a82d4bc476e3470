// The tiled product's kernels for 12-bit weights. Each encoding has a file, so that they compile side by side.
#include "kernels/cuda/sm90/tiled_launch.cuh"

namespace moiety::cuda::sm90 {

void TiledTwelveBitProduct(Context& context, const Product& product) {
  LaunchOfSize<Operands::kTwelveBitWeights>(context, product);
}

}  // namespace moiety::cuda::sm90
