// Which logical expert each slot holds.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "core/status.h"

namespace moiety {

// Slot s is on rank s / slots_per_rank(). Every expert has at least one slot in every layer.
struct Placement {
  int experts = 0;  // Logical; under mix placement the shared ones come after the routed ones.
  int slots = 0;
  int ranks = 1;
  std::vector<std::vector<int32_t>> layers;  // [MoE layer][slot]
  // Shared experts that are stored in another format than the routed ones have a pool of their own: the last `pooled`
  // slots of every rank, which always hold all of them in order.
  int pooled = 0;

  int slots_per_rank() const { return slots / ranks; }
};

// What a model and its layout ask of a placement.
struct PlacementShape {
  int experts = 0;
  int shared_experts = 0;  // How many of `experts`, the last ones, are shared.
  int slots = 0;           // A multiple of `ranks`.
  int ranks = 1;
  std::vector<bool> moe_layers;  // For each layer of the model, whether it has experts.
  bool shared_pool = false;      // See Placement::pooled.

  int pooled() const { return shared_pool ? shared_experts : 0; }
};

inline constexpr int kMostSlots = 16384;  // In one layer.

// Refuses slots that are too few, too many, or do not divide among the ranks.
Status CheckShape(const PlacementShape& shape);

// A placement without its pool of shared experts, and with it again.
Placement WithoutPool(const Placement& placement);
Placement WithPool(const Placement& routed, int pooled);

// The placement to start from: that of the file `expert_map`, or without one the experts in order.
StatusOr<Placement> InitialPlacement(const PlacementShape& shape, const std::string& expert_map);

}  // namespace moiety
