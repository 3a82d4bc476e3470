// ListGpus, from the CUDA runtime's device properties.
#include "kernels/gpus.h"

#include <cuda_runtime_api.h>

#include <absl/strings/str_format.h>

#include "kernels/backend.h"
#include "kernels/cuda/virtual_memory.h"

namespace moiety {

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

}  // namespace moiety
