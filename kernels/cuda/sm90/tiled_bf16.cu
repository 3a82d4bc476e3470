// The tiled product's kernels for BF16 weights. Each encoding has a file, so that they compile side by side.
#include "kernels/cuda/sm90/tiled_launch.cuh"

namespace moiety::cuda::sm90 {

void TiledBf16Product(Context& context, const Product& product) { LaunchOfSize<Operands::kPlain>(context, product); }

}  // namespace moiety::cuda::sm90
