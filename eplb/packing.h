// Greedy construction of a layer's placement, and reordering of a new placement so that few experts must move to reach
// it.
#pragma once

#include "eplb/layer_problem.h"

namespace moiety {

// Makes `slots` valid: every expert has a replica, all replicas are on their expert's home node, and no rank holds an
// expert twice while it could hold another. A valid placement is returned unchanged. Vacant expert slots go to the
// experts with the most load per replica, and those replicas are placed, heaviest first, on the lightest rank.
Slots Repair(const LayerProblem& problem, Slots slots);

inline Slots PackAfresh(const LayerProblem& problem) { return Repair(problem, Slots(problem.slots, kVacant)); }

// Permutes the ranks of each node in `plan`, so that each rank keeps many of the experts that it holds in `current`.
Slots MatchRanks(const LayerProblem& problem, const Slots& plan, const Slots& current);

// Reorders the experts within each rank, so that an expert which stays on a rank also stays in the same expert slot.
Slots KeepSlots(Slots plan, const Slots& current, int slots_per_rank);

}  // namespace moiety
