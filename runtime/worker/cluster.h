// How rank 0 drives the others: every order is one broadcast, carried out by all ranks in the same sequence.
#pragma once

#include <map>
#include <memory>
#include <string>

#include "runtime/worker/step_runner.h"
#include "runtime/worker/worker.h"

namespace moiety {

// A rank's side of it. All of it outlives the two functions' use of it.
struct RankContext {
  World& world;
  Topology topology;
  StepRunner& runner;
  const std::map<std::string, Command>& commands;
};

std::unique_ptr<Executor> LeadRanks(const RankContext& context);
void FollowOrders(const RankContext& context);

}  // namespace moiety
