// `moiety bench balance`: measures prefill with unevenly loaded experts before, during and after one rebalance.
#pragma once

#include "bench/bench.h"
#include "core/json.h"

namespace moiety {

// Every rank must call this, and rank 0 gets the figures. A model with shared experts is run twice: without mix
// placement, and with it.
StatusOr<Json> BenchBalance(const BenchOptions& bench, const EngineOptions& options, World& world);

}  // namespace moiety
