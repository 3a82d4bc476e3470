// Launches the router's kernels.
#pragma once

#include "kernels/cuda/common/gemm/product.h"

namespace moiety::cuda::MOIETY_TIER {

inline constexpr int kMostRoutedExperts = 1024;

// Whether the GPU can run FusedRoute, whose cluster of 8 blocks may not fit in a small share of a GPU.
bool CanFuseRoute(const Context& context);
// All of Backend::Route in one kernel: the norm if it has few enough rows, the logits, and the choice of experts. The
// operands must be aligned.
void FusedRoute(Context& context, const RouteArgs& args);
// The same with the norm of a few hundred rows, for small routers. Only Hopper has it.
bool FitsNormRoute(const RouteArgs& args);
void NormRoute(Context& context, const RouteArgs& args);
// Only the choice of experts, from args.logits.
void SelectRoutes(Context& context, const RouteArgs& args);

}  // namespace moiety::cuda::MOIETY_TIER
