#include "kernels/cuda/common/gemm/prefetch.h"

#include <algorithm>

#include "kernels/cuda/common/cache_hints.cuh"
#include "kernels/cuda/common/launch.cuh"
#include "kernels/twelve_bits.h"

namespace moiety::cuda::sm90 {
namespace {

constexpr int kMostBytes = 20 << 20;  // L2 would not keep more until it is used.
constexpr int kBlocks = 64;           // Each can ask for only 50 GB/s.
constexpr int kPieceBytes = 8 << 10;
// The speed of an H100's memory. Any faster, and the loads of the kernels that run meanwhile would have to queue.
constexpr int kBytesPerClock = 1700;

// The first warp prefetches, and the second tells it when to stop.
__global__ void PrefetchKernel(const char* weights, int bytes) {
  __shared__ volatile bool stops;
  LaunchDependents();
  if (threadIdx.x == 0) stops = false;
  __syncthreads();
  if (threadIdx.x >= kWarpSize) {
    WaitForInputs();
    stops = true;
  } else if (threadIdx.x == 0) {
    int64_t due = clock64();
    for (int at = blockIdx.x * kPieceBytes; at + kPieceBytes <= bytes && !stops; at += kBlocks * kPieceBytes) {
      PrefetchToL2(weights + at, kPieceBytes);
      for (due += kBlocks * kPieceBytes / kBytesPerClock; clock64() < due;) {
      }
    }
  }
}

}  // namespace

void PrefetchWeights(Context& context, const Product& p, int64_t rows) {
  const int64_t bytes = p.twelve_bits ? TwelveBitBytes(rows, p.in) : rows * WeightRowBytes(p);
  if (!Aligned(p)) return;
  Launch(context, "prefetch weights", PrefetchKernel, {kBlocks, 2 * kWarpSize}, static_cast<const char*>(p.weight),
         static_cast<int>(std::min<int64_t>(bytes, kMostBytes)));
}

}  // namespace moiety::cuda::sm90
