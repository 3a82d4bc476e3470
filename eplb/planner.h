// The planner of expert-parallel load balancing (EPLB). From the experts' loads it decides how many replicas each
// expert gets, and on which ranks. It uses no device and no MPI, and the same inputs always give the same plan.
#pragma once

#include "core/status.h"
#include "eplb/loads.h"
#include "eplb/placement.h"

namespace moiety {

// A gain is the amount by which a layer's imbalance (see loads.h) falls.
struct PlanSettings {
  // The numbers of nodes (hosts) and of expert groups. If both exceed 1, all replicas of the experts of an expert group
  // stay on one node (see groups.h).
  int nodes = 1;
  int groups = 1;
  int shared_experts = 0;  // How many of the last experts are shared ones, which belong to no expert group.

  double target = 1;  // Stop once the mean imbalance over layers is this low.

  // ImprovePlacement leaves a layer alone unless its gain is at least `least_gain` and also exceeds the sampling noise
  // of its token counts. A gain of `sure_gain` * log2(ranks) is taken however noisy the counts are.
  double least_gain = 0.001;
  double sure_gain = 0.05;
};

// The fewest expert slots that give every node room for its share of the expert groups.
int64_t SlotsForGroups(const PlanSettings& settings, const Placement& shape);

// Refuses numbers of nodes and expert groups that do not fit the placement's shape.
Status CheckPlanSettings(const PlanSettings& settings, const Placement& shape);

// Both planning functions need settings that passed CheckPlanSettings, and loads that have the placement's shape and
// pass IsLoad. Neither gives a rank an expert twice while it could hold another.

// Starts from `current`, and changes it only where the gain is worth moving experts. An expert that stays on its rank
// stays in its expert slot.
Placement ImprovePlacement(const Loads& loads, const Placement& current, const PlanSettings& settings);

// Plans from nothing, using only the dimensions of `shape`. A layer with no load keeps its placement from `shape`, if
// that is valid.
Placement PlanAfresh(const Loads& loads, const Placement& shape, const PlanSettings& settings);

}  // namespace moiety
