// Assigns expert groups to nodes. Some routers pick a token's experts from only a few expert groups, so keeping each
// group on one node limits the number of nodes that a token is sent to.
#pragma once

#include <vector>

#include "eplb/layer_problem.h"

namespace moiety {

// The first `count * size` experts form `count` groups of consecutive experts; any others may go anywhere. Every node
// gets at least one expert group, and at most count / nodes, rounded up.
struct ExpertGroups {
  int count = 1;
  int size = 0;
};

// Both functions return a value for LayerProblem::homes.

// Gives each expert group the node that already holds most of it in `slots`, as long as that node has room.
std::vector<int> CurrentHomes(const LayerProblem& problem, ExpertGroups groups, const Slots& slots);

// Assigns the expert groups so that the nodes' loads are even, starting from `problem.homes` if that is set.
std::vector<int> BalancedHomes(const LayerProblem& problem, ExpertGroups groups);

}  // namespace moiety
