// Expert loads (how many tokens each expert gets), and how evenly a placement spreads them over the ranks.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "eplb/placement.h"

namespace moiety {

using Loads = std::vector<std::vector<double>>;  // [MoE layer][logical expert]

inline constexpr double kLargestLoad = 1e30;

// Whether the planner can take `value` as a load. NaN is not one.
constexpr bool IsLoad(double value) { return value >= 0 && value <= kLargestLoad; }

// The load on each rank in one layer, where `slots` is that layer of a Placement. An expert's load is split evenly over
// its replicas.
std::vector<double> RankLoads(std::span<const double> loads, std::span<const int32_t> slots, int ranks);

// The busiest rank's load divided by the mean, so 1 is even. It is 1 if there is no load.
double Imbalance(std::span<const double> rank_loads);

// The mean of the layers' imbalances.
double Imbalance(const Loads& loads, const Placement& placement);

}  // namespace moiety
