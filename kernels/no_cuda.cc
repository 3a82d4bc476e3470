// Linked in place of kernels/cuda when the build has no CUDA.
#include "kernels/backend.h"

namespace moiety {

StatusOr<int> CountGpus() { return absl::FailedPreconditionError("this build has no CUDA back end"); }

StatusOr<std::unique_ptr<Backend>> MakeCudaBackend(const BackendOptions& /*options*/) { return CountGpus().status(); }

}  // namespace moiety
