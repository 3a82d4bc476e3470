// The products of attention for a warpgroup's 64 queries, on the operands of grouped_tile.cuh. Both tiers have:
//
//   StartScores(queries, keys, scores)         scores = queries keys^T, with the queries in registers or shared memory
//   StartValues(weights, values, sums)         sums += weights values
//   StartMixing<kAdds>(left, square, sums)     sums = (or +=) left square^T, for a swizzled tile of 64 by 64
//   WaitForProducts<kLater>()                  Returns when all but the last kLater of those have finished.
#pragma once

#if MOIETY_HOPPER
#include "kernels/cuda/sm90/warpgroup_products.cuh"
#else
#include "kernels/cuda/portable/warpgroup_products.cuh"
#endif
