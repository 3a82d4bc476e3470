// The Backend of each tier of kernels (see tier.h), among which MakeCudaBackend chooses.
#pragma once

#include <cuda_runtime_api.h>

#include "kernels/backend.h"

namespace moiety::cuda {

// Defined only in a build for compute capability 9.0.
namespace sm90 {
StatusOr<std::unique_ptr<Backend>> MakeBackend(const BackendOptions& options, const cudaDeviceProp& properties);
}

namespace portable {
StatusOr<std::unique_ptr<Backend>> MakeBackend(const BackendOptions& options, const cudaDeviceProp& properties);
}

}  // namespace moiety::cuda
