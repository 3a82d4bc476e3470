// The part of `moiety check` that looks at how the launcher set the ranks up.
#pragma once

#include "runtime/check/trial.h"

namespace moiety {

// Collective. Warns of each NCCL variable, and of CUDA_VISIBLE_DEVICES, where ranks differ in a way that they should
// not. Call it before the engine sets any for one rank.
void CompareEnvironments(World& world);

// Collective. Prints each host's ranks and devices.
void ListHosts(const CheckContext& context);

}  // namespace moiety
