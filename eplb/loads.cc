#include "eplb/loads.h"

#include <algorithm>
#include <numeric>

namespace moiety {

std::vector<double> RankLoads(std::span<const double> loads, std::span<const int32_t> slots, int ranks) {
  std::vector<int> replicas(loads.size());
  for (const int32_t expert : slots) ++replicas[expert];
  const size_t per_rank = slots.size() / ranks;
  std::vector<double> rank_loads(ranks);
  for (size_t slot = 0; slot < slots.size(); ++slot) {
    rank_loads[slot / per_rank] += loads[slots[slot]] / replicas[slots[slot]];
  }
  return rank_loads;
}

double Imbalance(std::span<const double> rank_loads) {
  const double total = std::accumulate(rank_loads.begin(), rank_loads.end(), 0.0);
  return total > 0 ? std::ranges::max(rank_loads) * rank_loads.size() / total : 1;
}

double Imbalance(const Loads& loads, const Placement& placement) {
  double sum = 0;
  for (size_t layer = 0; layer < loads.size(); ++layer) {
    sum += Imbalance(RankLoads(loads[layer], placement.layers[layer], placement.ranks));
  }
  return loads.empty() ? 1 : sum / loads.size();
}

}  // namespace moiety
