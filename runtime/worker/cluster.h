// How rank 0 drives the other ranks. It broadcasts each step and each step command, and all ranks carry them out on
// their main threads in that order. Background commands take another route; see background.h.
#pragma once

#include <memory>

#include "parallel/topology.h"
#include "parallel/world.h"
#include "runtime/engine/command_table.h"
#include "runtime/engine/executor.h"
#include "runtime/worker/step_runner.h"

namespace moiety {

// The parts of one rank that carry out orders. They must outlive the executor, or the call of FollowOrders.
struct RankContext {
  World& world;
  Topology topology;
  StepRunner& runner;
  const CommandTable& commands;
};

// For rank 0.
std::unique_ptr<Executor> LeadRanks(const RankContext& context);
// For every other rank. Returns when rank 0 destroys its executor.
void FollowOrders(const RankContext& context);

}  // namespace moiety
