// The tiled product's kernels for MXFP4 weights. Each encoding has a file, so that they compile side by side.
#include "kernels/cuda/sm90/tiled_launch.cuh"

namespace moiety::cuda::sm90 {

void TiledMxfp4Product(Context& context, const Product& product) {
  LaunchOfSize<Operands::kMxfp4Weights>(context, product);
}

}  // namespace moiety::cuda::sm90
