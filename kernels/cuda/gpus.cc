// Counts and lists the GPUs, and chooses a GPU's tier of kernels from its compute capability.
#include "kernels/gpus.h"

#include <cuda_runtime_api.h>

#include <absl/strings/str_format.h>

#include "kernels/cuda/tiers.h"
#include "kernels/cuda/virtual_memory.h"

namespace moiety {

StatusOr<int> CountGpus() {
  int driver = 0;
  if (cudaDriverGetVersion(&driver) != cudaSuccess || driver == 0) {
    return absl::FailedPreconditionError("no NVIDIA driver is installed");
  }
  if (driver / 1000 < CUDART_VERSION / 1000) {
    return absl::FailedPreconditionError(absl::StrCat("the NVIDIA driver is for CUDA ", driver / 1000,
                                                      ", but this build needs one for CUDA ", CUDART_VERSION / 1000));
  }
  int count = 0;
  if (const cudaError_t result = cudaGetDeviceCount(&count); result != cudaSuccess || count == 0) {
    return absl::FailedPreconditionError(
        absl::StrCat("no GPU is visible: ", cudaGetErrorString(result != cudaSuccess ? result : cudaErrorNoDevice)));
  }
  return count;
}

StatusOr<std::vector<VisibleGpu>> ListGpus() {
  ASSIGN_OR_RETURN(const int count, CountGpus());
  std::vector<VisibleGpu> gpus;
  for (int ordinal = 0; ordinal < count; ++ordinal) {
    cudaDeviceProp facts = {};
    RETURN_IF_ERROR(cuda::CudaStatus(cudaGetDeviceProperties(&facts, ordinal), "describing a GPU"));
    gpus.push_back({std::string(facts.uuid.bytes, sizeof(facts.uuid.bytes)),
                    absl::StrFormat("%04x:%02x:%02x.0", facts.pciDomainID, facts.pciBusID, facts.pciDeviceID)});
  }
  return gpus;
}

StatusOr<std::unique_ptr<Backend>> MakeCudaBackend(const BackendOptions& options) {
  ASSIGN_OR_RETURN(const int count, CountGpus());
  if (options.gpu < 0 || options.gpu >= count) return Invalid("there is no GPU ", options.gpu, "; ", count, " visible");
  cudaDeviceProp properties = {};
  RETURN_IF_ERROR(cuda::CudaStatus(cudaGetDeviceProperties(&properties, options.gpu), "describing the GPU"));
  if (properties.major < 8) {
    return absl::FailedPreconditionError(absl::StrCat(
        "GPU ", options.gpu, " (", properties.name, ") has compute capability ", properties.major, ".",
        properties.minor, ", but the CUDA kernels need 8.0 (Ampere) or later; pass --device cpu to do without"));
  }
  if (properties.major == 9 && properties.minor == 0 && !options.portable_kernels) {
#ifdef MOIETY_HAS_SM90
    return cuda::sm90::MakeBackend(options, properties);
#else
    return absl::FailedPreconditionError(
        absl::StrCat("this build lacks the kernels for GPU ", options.gpu, " (", properties.name,
                     "); build with GPUS=9.0 or GPUS=all, or pass --kernels portable for slower ones"));
#endif
  }
  return cuda::portable::MakeBackend(options, properties);
}

}  // namespace moiety
