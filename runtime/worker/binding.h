// Gives a rank its device and its share of the host's cores.
#pragma once

#include <memory>

#include "kernels/backend.h"
#include "parallel/world.h"
#include "runtime/options/options.h"

namespace moiety {

struct Binding {
  std::unique_ptr<Backend> backend;
  int threads = 1;
  int sharers = 1;  // The ranks whose memory is this device's, this one included.
};

// Collective. Every rank gets the same kind of device, or the same error.
StatusOr<Binding> BindDevice(const EngineOptions& options, World& world);

}  // namespace moiety
