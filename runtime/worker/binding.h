// Chooses a rank's device and its number of CPU threads at start-up, and creates its back end.
#pragma once

#include <memory>

#include "kernels/backend.h"
#include "parallel/world.h"
#include "runtime/options/options.h"

namespace moiety {

struct Binding {
  std::unique_ptr<Backend> backend;
  int threads = 1;  // For the CPU back end and for loading weights.
  int sharers = 1;  // How many ranks allocate from this device's memory, this one included.
};

// Every rank must call it. They all get the same kind of device, or the same error.
StatusOr<Binding> BindDevice(const EngineOptions& options, World& world);

}  // namespace moiety
