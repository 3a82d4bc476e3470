// Lists the GPUs that this process may use, so that they can be assigned to ranks.
#pragma once

#include <string>
#include <vector>

#include "core/status.h"

namespace moiety {

struct VisibleGpu {
  std::string id;   // As Device::id.
  std::string bus;  // The PCI address as Linux spells it, "0000:3b:00.0". MIG instances of one card share it.
};

// The GPUs in order of CUDA ordinal, or the error of CountGpus if there is none. It creates no CUDA context.
StatusOr<std::vector<VisibleGpu>> ListGpus();

}  // namespace moiety
