// The placement as routers read it, and the loads that they count.
#pragma once

#include <cstdint>
#include <vector>

#include "eplb/placement.h"
#include "kernels/arena.h"

namespace moiety {

class ExpertTables {
 public:
  // `placement` must outlive this. Without `count_loads` the routers count nothing.
  Status Allocate(Placement& placement, bool count_loads, Device& device);

  // Switches a layer, on the host at once and on the device after the work queued so far.
  void SetLayer(int moe_layer, const std::vector<int32_t>& slots);

  // RouteArgs::replicas; empty if every expert always stays in the slot of its own number.
  View replicas(int moe_layer) const;
  // I32 [MoE layers, logical experts]: routes since it was last zeroed, for this rank's data-parallel group. Every rank
  // of a group counts the same. Empty if nothing is counted.
  View loads() const { return loads_; }

 private:
  void Upload(int moe_layer);

  Placement* placement_ = nullptr;
  Device* device_ = nullptr;
  Arena memory_;
  Arena host_memory_;
  View replicas_;
  View host_replicas_;
  View loads_;
  std::vector<std::unique_ptr<Event>> uploaded_;  // Per layer: its host copy may be written again.
};

}  // namespace moiety
