// Building a layer's placement greedily, and lining one up with another.
#pragma once

#include "eplb/layer_problem.h"

namespace moiety {

// Makes `slots` valid: every expert has a slot, on its node, and no rank holds one twice while it could hold another.
// Valid slots come back unchanged. Spare slots go to the experts with the most load per replica, and replicas go,
// heaviest first, to the lightest rank.
Slots Repair(const LayerProblem& problem, Slots slots);

inline Slots PackAfresh(const LayerProblem& problem) { return Repair(problem, Slots(problem.slots, kVacant)); }

// Renumbers the ranks of each node so that they keep much of what they hold in `current`.
Slots MatchRanks(const LayerProblem& problem, const Slots& plan, const Slots& current);

// Reorders each rank's slots so that an expert which stays on the rank stays in its slot.
Slots KeepSlots(Slots plan, const Slots& current, int slots_per_rank);

}  // namespace moiety
