// One layer as the parts of the planner see it.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

namespace moiety {

using Slots = std::vector<int32_t>;  // The expert in each slot.

inline constexpr int32_t kVacant = -1;
inline constexpr int kAnyNode = -1;

struct LayerProblem {
  std::span<const double> loads;  // By expert.
  int slots = 0;
  int ranks = 1;
  int nodes = 1;           // Each has an equal run of ranks.
  std::vector<int> homes;  // By expert: the node of all its replicas, or kAnyNode. Empty if all may go anywhere.

  int experts() const { return static_cast<int>(loads.size()); }
  int slots_per_rank() const { return slots / ranks; }
  int ranks_per_node() const { return ranks / nodes; }
  int home(int expert) const { return homes.empty() ? kAnyNode : homes[expert]; }
  bool Allows(int expert, int rank) const {
    return home(expert) == kAnyNode || home(expert) == rank / ranks_per_node();
  }
};

}  // namespace moiety
