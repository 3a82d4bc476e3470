// Tokens per logical expert, and what they put on each rank.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "eplb/placement.h"

namespace moiety {

using Loads = std::vector<std::vector<double>>;  // [MoE layer][logical expert]

// An expert's load is split evenly over its replicas.
std::vector<double> RankLoads(std::span<const double> loads, std::span<const int32_t> slots, int ranks);

// Busiest rank / mean rank; 1 where there is no load.
double Imbalance(std::span<const double> rank_loads);

// The mean over layers.
double Imbalance(const Loads& loads, const Placement& placement);

}  // namespace moiety
