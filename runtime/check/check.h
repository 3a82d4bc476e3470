// `moiety check`: sets the ranks up as an engine would, with no model, and tries every link and collective with known
// data.
#pragma once

#include <ostream>
#include <string>

#include "parallel/world.h"
#include "runtime/options/options.h"

namespace moiety {

struct CheckOptions {
  std::string push_host;          // Where this host would listen for pushes.
  bool interface_chosen = false;  // By --interface.
};

// Every rank calls this, after CaptureWarnings. Rank 0 prints to `out`. All return an error if anything failed, or if
// there was a warning.
Status RunCheck(const CheckOptions& check, const EngineOptions& options, World& world, std::ostream& out);

}  // namespace moiety
