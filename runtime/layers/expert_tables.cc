#include "runtime/layers/expert_tables.h"

#include <algorithm>
#include <numeric>

#include "parallel/wait.h"

namespace moiety {

Status ExpertTables::Allocate(Placement& placement, bool count_loads, Device& device) {
  placement_ = &placement;
  device_ = &device;
  const auto layers = std::ssize(placement.layers);
  std::vector<int32_t> in_order(placement.experts);
  std::iota(in_order.begin(), in_order.end(), 0);
  // Experts move only if loads are counted. If they never move and start in order, routers need no table.
  if (layers == 0 || (!count_loads && std::ranges::count(placement.layers, in_order) == layers)) return OkStatus();

  const int most_replicas = placement.slots - placement.experts + 1;
  memory_.Plan(replicas_, DType::kI32, layers * placement.experts, 1 + most_replicas);
  if (count_loads) memory_.Plan(loads_, DType::kI32, layers, placement.experts);
  host_memory_.Plan(host_replicas_, DType::kI32, replicas_.rows, replicas_.cols);
  RETURN_IF_ERROR(memory_.Allocate(device, MemoryTag::kScratch));
  RETURN_IF_ERROR(host_memory_.AllocateHost(device));
  for (int layer = 0; layer < layers; ++layer) {
    uploaded_.push_back(device.NewEvent());
    Upload(layer);
  }
  return OkStatus();
}

void ExpertTables::SetLayer(int moe_layer, const std::vector<int32_t>& experts) {
  MOIETY_CHECK(replicas_ && std::ssize(experts) == placement_->slots);
  // Waits for the previous upload from the host's copy. A device error ends the wait too, and the next step reports it.
  for (Backoff backoff; !uploaded_[moe_layer]->Done().value_or(true);) backoff.Pause();
  placement_->layers[moe_layer] = experts;
  Upload(moe_layer);
}

View ExpertTables::replicas(int moe_layer) const {
  return replicas_ ? replicas_.Rows(int64_t{moe_layer} * placement_->experts, placement_->experts) : View{};
}

void ExpertTables::Upload(int moe_layer) {
  const View host = host_replicas_.Rows(int64_t{moe_layer} * placement_->experts, placement_->experts);
  std::fill_n(host.as<int32_t>(), host.elements(), 0);
  for (int32_t slot = 0; slot < placement_->slots; ++slot) {
    auto* row = host.Rows(placement_->layers[moe_layer][slot], 1).as<int32_t>();
    MOIETY_CHECK(row[0] + 1 < host.cols, "a placement loses an expert");
    row[++row[0]] = slot;
  }
  device_->Copy(host, replicas(moe_layer));
  uploaded_[moe_layer]->Record();
}

}  // namespace moiety
