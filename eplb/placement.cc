#include "eplb/placement.h"

#include <algorithm>
#include <numeric>
#include <tuple>

#include "eplb/expert_map.h"

namespace moiety {
namespace {

// Chooses the expert for an expert slot that is left over. It prefers the expert that this rank holds least often, then
// one with no replica yet, then a shared one, then the one with the fewest replicas. Ties go to the first from `start`
// on.
int ChooseSpare(const std::vector<int>& on_rank, const std::vector<int>& replicas, int routed, int start) {
  const int experts = static_cast<int>(replicas.size());
  const auto order = [&](int e) { return std::tuple(on_rank[e], replicas[e] > 0, e < routed, replicas[e]); };
  int best = start % experts;
  for (int i = 1; i < experts; ++i) {
    const int expert = (start + i) % experts;
    if (order(expert) < order(best)) best = expert;
  }
  return best;
}

// Gives each rank an equal run of the routed experts, and fills its remaining expert slots by ChooseSpare.
std::vector<int32_t> LayerInOrder(const PlacementShape& shape) {
  std::vector<int32_t> slots(shape.slots);
  std::iota(slots.begin(), slots.end(), 0);
  if (shape.slots == shape.experts) return slots;

  const int64_t routed = shape.experts - shape.shared_experts;
  const int per_rank = shape.slots / shape.ranks;
  std::vector<int> replicas(shape.experts, 0);
  std::fill_n(replicas.begin(), routed, 1);
  for (int rank = 0; rank < shape.ranks; ++rank) {
    const int first = rank * routed / shape.ranks;
    const int end = (rank + 1) * routed / shape.ranks;
    std::vector<int> on_rank(shape.experts, 0);
    for (int i = 0; i < per_rank; ++i) {
      const bool spare = first + i >= end;
      const int expert = spare ? ChooseSpare(on_rank, replicas, routed, end) : first + i;
      replicas[expert] += spare;
      ++on_rank[expert];
      slots[rank * per_rank + i] = expert;
    }
  }
  return slots;
}

}  // namespace

Status CheckShape(const PlacementShape& shape) {
  if (shape.ranks < 1) return Invalid("there must be at least one rank, not ", shape.ranks);
  if (shape.slots > kMostSlots) return Invalid(shape.slots, " expert slots are more than the limit of ", kMostSlots);
  if (shape.slots < shape.experts) {
    return Invalid(shape.slots, " expert slots cannot hold ", shape.experts, " experts; each needs at least one");
  }
  if (shape.slots - int64_t{shape.pooled()} * shape.ranks < shape.experts - shape.pooled()) {
    return Invalid(shape.slots, " expert slots cannot hold ", shape.experts - shape.pooled(), " routed experts, and ",
                   shape.pooled(), " shared ones on each of ", shape.ranks, " ranks");
  }
  if (shape.slots % shape.ranks != 0) {
    return Invalid(shape.slots, " expert slots do not divide among ", shape.ranks,
                   " ranks; the next number that does is ", (shape.slots / shape.ranks + 1) * int64_t{shape.ranks});
  }
  return OkStatus();
}

Placement WithoutPool(const Placement& placement) {
  const int pooled = placement.pooled;
  const int per_rank = placement.slots_per_rank();
  Placement routed{placement.experts - pooled, placement.slots - pooled * placement.ranks, placement.ranks};
  for (const std::vector<int32_t>& layer : placement.layers) {
    std::vector<int32_t>& slots = routed.layers.emplace_back();
    for (int slot = 0; slot < placement.slots; ++slot) {
      if (slot % per_rank < per_rank - pooled) slots.push_back(layer[slot]);
    }
  }
  return routed;
}

Placement WithPool(const Placement& routed, int pooled) {
  Placement placement{routed.experts + pooled, routed.slots + pooled * routed.ranks, routed.ranks, {}, pooled};
  for (const std::vector<int32_t>& layer : routed.layers) {
    std::vector<int32_t>& slots = placement.layers.emplace_back();
    for (int slot = 0; slot < routed.slots; ++slot) {
      slots.push_back(layer[slot]);
      if ((slot + 1) % routed.slots_per_rank() != 0) continue;
      for (int shared = 0; shared < pooled; ++shared) slots.push_back(routed.experts + shared);
    }
  }
  return placement;
}

StatusOr<Placement> InitialPlacement(const PlacementShape& shape, const std::string& expert_map) {
  RETURN_IF_ERROR(CheckShape(shape));
  const auto layers = std::count(shape.moe_layers.begin(), shape.moe_layers.end(), true);
  if (!expert_map.empty()) return ReadExpertMap(expert_map, shape);
  const int pooled = shape.pooled();
  const PlacementShape rest{shape.experts - pooled, shape.shared_experts - pooled, shape.slots - pooled * shape.ranks,
                            shape.ranks};
  Placement placement{.experts = rest.experts, .slots = rest.slots, .ranks = rest.ranks};
  if (layers > 0) placement.layers.assign(layers, LayerInOrder(rest));
  return WithPool(placement, pooled);
}

}  // namespace moiety
