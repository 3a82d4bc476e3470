// The part of `moiety check` that tries all-reduces and all-gathers.
#pragma once

#include "parallel/communicator.h"
#include "runtime/check/trial.h"

namespace moiety {

// Collective. Tries a small and a large one of each. `name` says whose communicator it is.
Status CheckCollectives(const CheckContext& context, Communicator& group, const std::string& name);

}  // namespace moiety
