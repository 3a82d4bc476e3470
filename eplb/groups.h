// Which node each group of experts lives on.
#pragma once

#include <vector>

#include "eplb/layer_problem.h"

namespace moiety {

// The first `count * size` experts form contiguous groups; the others may go anywhere. A node has at least one group,
// and at most its share, rounded up.
struct Groups {
  int count = 1;
  int size = 0;
};

// These return LayerProblem::homes.

// Each group's node is the one that holds most of it in `slots`, while there is room.
std::vector<int> CurrentHomes(const LayerProblem& problem, Groups groups, const Slots& slots);

// Evens out the nodes' loads, starting from `problem.homes` if there are any.
std::vector<int> BalancedHomes(const LayerProblem& problem, Groups groups);

}  // namespace moiety
