// `moiety bench balance`: a skewed prefill load before, during and after a rebalance.
#pragma once

#include "bench/bench.h"
#include "core/json.h"

namespace moiety {

// Collective; rank 0 gets the figures. On a model with shared experts it runs without and with mix placement.
StatusOr<Json> BenchBalance(const BenchOptions& bench, const EngineOptions& options, World& world);

}  // namespace moiety
