// The tiled product's kernels for BF16 weights. Each encoding has a file, so that they compile side by side.
#include "kernels/cuda/gemm/tiled_launch.cuh"

namespace moiety::cuda::MOIETY_TIER {

void TiledBf16Product(Context& context, const Product& product) { LaunchOfSize<Operands::kPlain>(context, product); }

}  // namespace moiety::cuda::MOIETY_TIER
