// Plans replicas and placement. Pure: no device, no MPI, and the same inputs give the same plan.
#pragma once

#include "core/status.h"
#include "eplb/loads.h"
#include "eplb/placement.h"

namespace moiety {

// Gains are falls in a layer's imbalance.
struct PlanSettings {
  // With more than one of each, every replica of a group's experts stays on one node.
  int nodes = 1;
  int groups = 1;
  int shared_experts = 0;  // The last experts; they belong to no group.

  double target = 1;  // Stop once the mean imbalance over layers is this low.

  // A layer of the current placement is left alone unless it gains at least `least_gain`, and more than the sampling
  // noise of its counts. A gain of `sure_gain` for each doubling of the ranks is taken however few the counts.
  double least_gain = 0.001;
  double sure_gain = 0.05;
};

// The fewest slots that give every node room for its share of the groups.
int64_t SlotsForGroups(const PlanSettings& settings, const Placement& shape);

// Refuses nodes and groups that do not fit the placement's shape.
Status CheckPlanSettings(const PlanSettings& settings, const Placement& shape);

// These two need checked settings, and finite loads of the placement's shape, none negative. No rank gets an expert
// twice while it could hold another.

// Moves only what pays. An expert that stays on its rank stays in its slot.
Placement ImprovePlacement(const Loads& loads, const Placement& current, const PlanSettings& settings);

// Takes nothing but the shape from `shape`, except for layers with no load, which it keeps if they are valid.
Placement PlanAfresh(const Loads& loads, const Placement& shape, const PlanSettings& settings);

}  // namespace moiety
