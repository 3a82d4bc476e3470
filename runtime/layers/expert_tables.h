// The device tables that routers use: one maps each logical expert to the expert slots that hold it, and in the other
// they count how many tokens choose each expert, for the balancer.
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

  // Gives a layer a new placement: `experts` holds the logical id in each expert slot. The host's copy changes at once,
  // and the device's after the work that is queued so far.
  void SetLayer(int moe_layer, const std::vector<int32_t>& experts);

  // The table for RouteArgs::replicas. It is empty if expert e always stays in expert slot e.
  View replicas(int moe_layer) const;
  // I32 [MoE layers, logical experts]: how often this rank's data-parallel group has chosen each expert since the table
  // was zeroed. All ranks of that group have the same counts. It is empty if nothing is counted.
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
  std::vector<std::unique_ptr<Event>> uploaded_;  // For each layer, completes when its host copy may be overwritten.
};

}  // namespace moiety
