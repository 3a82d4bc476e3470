// The placement of experts on ranks.
//
// A logical expert is an expert as the checkpoint numbers it. An expert slot is room for one expert's weights on one
// rank. A placement says, for every MoE layer, which logical expert each expert slot holds. An expert that is in
// several of them has that many replicas.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "core/status.h"

namespace moiety {

// Expert slot s is on rank s / slots_per_rank(). Every expert has at least one replica in every layer.
struct Placement {
  int experts = 0;  // Logical experts. Under --mix-placement, the shared experts come after the routed ones.
  int slots = 0;    // Expert slots in one layer, over all ranks.
  int ranks = 1;
  std::vector<std::vector<int32_t>> layers;  // [MoE layer][expert slot]: the logical expert there.
  // Shared experts that are stored in another format than the routed ones cannot use the same expert slots, so they get
  // a pool of their own. The last `pooled` expert slots of every rank always hold all of them, in order.
  int pooled = 0;

  int slots_per_rank() const { return slots / ranks; }
};

// The dimensions that a placement must have to fit a model and its parallel layout.
struct PlacementShape {
  int experts = 0;
  int shared_experts = 0;  // How many of `experts`, the last ones, are shared.
  int slots = 0;           // A multiple of `ranks`.
  int ranks = 1;
  std::vector<bool> moe_layers;  // For each layer of the model, whether it has experts.
  bool shared_pool = false;      // See Placement::pooled.

  int pooled() const { return shared_pool ? shared_experts : 0; }
};

inline constexpr int kMostSlots = 16384;  // The most expert slots in one layer.

// Refuses a number of expert slots that is too small, too large, or does not divide among the ranks.
Status CheckShape(const PlacementShape& shape);

// Removes the pool of shared experts from a placement, and adds it back.
Placement WithoutPool(const Placement& placement);
Placement WithPool(const Placement& routed, int pooled);

// The placement to start from: the one in the file `expert_map` or, if that is empty, the experts in order.
StatusOr<Placement> InitialPlacement(const PlacementShape& shape, const std::string& expert_map);

}  // namespace moiety
