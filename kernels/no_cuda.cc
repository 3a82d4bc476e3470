// Linked in place of kernels/cuda when the build has no CUDA.
#include "kernels/backend.h"
#include "kernels/gpus.h"
#include "kernels/importer.h"

namespace moiety {

StatusOr<int> CountGpus() { return absl::FailedPreconditionError("this build has no CUDA back end"); }

StatusOr<std::vector<VisibleGpu>> ListGpus() { return CountGpus().status(); }

StatusOr<std::unique_ptr<Backend>> MakeCudaBackend(const BackendOptions& /*options*/) { return CountGpus().status(); }

std::unique_ptr<Importer> MakeCudaImporter(Device& /*device*/) { return nullptr; }

}  // namespace moiety
