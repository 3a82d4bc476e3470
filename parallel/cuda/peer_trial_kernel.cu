#include "parallel/cuda/peer_trial_kernel.h"

namespace moiety {
namespace {

__global__ void TrialCopyKernel(const char* from, char* to) { to[threadIdx.x] = from[threadIdx.x]; }

}  // namespace

cudaError_t LaunchTrialCopy(const char* from, char* to, int bytes, cudaStream_t stream) {
  const cudaLaunchConfig_t config{.gridDim = 1, .blockDim = static_cast<unsigned>(bytes), .stream = stream};
  return cudaLaunchKernelEx(&config, TrialCopyKernel, from, to);
}

}  // namespace moiety
