// The placement of a model's experts at start-up, from the flags that shape it.
#pragma once

#include "eplb/placement.h"
#include "parallel/topology.h"
#include "runtime/layers/config.h"
#include "runtime/options/options.h"

namespace moiety {

// Refuses flags that do not fit the model. The placement is empty for a model without experts, and has one more layer
// if a draft head is in use. With `shared_pool`, mixed-in shared experts get expert slots apart from the routed ones.
StatusOr<Placement> PlaceExperts(const EngineOptions& options, const ModelConfig& config, const Topology& topology,
                                 bool shared_pool);

}  // namespace moiety
