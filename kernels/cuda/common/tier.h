// The tier of kernels that this file is being compiled for.
//
// There are two tiers. `sm90` uses all that Hopper has. `portable` is compiled for compute capability 8.0, and so has
// no wgmma, clusters, bulk copies, FP8 instructions or dependent launch. Most sources are compiled once for each, with
// MOIETY_TIER as the name of their namespace, and differ only inside small primitives. cmake/cuda.cmake sets the
// macros.
#pragma once

namespace moiety::cuda::MOIETY_TIER {

inline constexpr bool kHopper = MOIETY_HOPPER;

// The shared memory that one block may have, static and dynamic together.
inline constexpr int kMostSharedBytes = kHopper ? 227 << 10 : 99 << 10;

}  // namespace moiety::cuda::MOIETY_TIER
