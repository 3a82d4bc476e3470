// The kernel with which TryPeerLinks reads and writes a peer's memory. CUDA's own copies would not do: they take a
// detour through the host where a link is missing.
#pragma once

#include <cuda_runtime_api.h>

namespace moiety {

// Copies `bytes`, at most 1,024.
cudaError_t LaunchTrialCopy(const char* from, char* to, int bytes, cudaStream_t stream);

}  // namespace moiety
