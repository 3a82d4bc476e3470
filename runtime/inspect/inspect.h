// `moiety inspect`: what a model and its adapters hold, and the memory that they take on each rank.
#pragma once

#include <ostream>

#include "core/status.h"
#include "runtime/options/options.h"

namespace moiety {

struct InspectOptions {
  EngineOptions engine;  // The model, its layout and its adapters, as `serve` takes them.
  int ranks = 0;         // 0: what the parallel sizes multiply to, or one.
  bool json = false;
  bool all_tensors = false;  // In text, a line for every tensor, rather than for each kind.
};

// Needs no device and no MPI. Prints what it can, then returns the first thing that the engine would refuse.
Status RunInspect(const InspectOptions& options, std::ostream& out);

}  // namespace moiety
