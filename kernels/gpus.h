// The GPUs that this process may use.
#pragma once

#include <string>
#include <tuple>
#include <vector>

#include "core/status.h"

namespace moiety {

struct VisibleGpu {
  std::string id;   // As Device::id.
  std::string bus;  // Its PCI address as Linux spells it, "0000:3b:00.0". The parts of a MIG card have the same.

  static auto Fields(auto& self) { return std::tie(self.id, self.bus); }
};

// By CUDA ordinal, at least one; or the error of CountGpus. It opens none of them.
StatusOr<std::vector<VisibleGpu>> ListGpus();

}  // namespace moiety
