#include "runtime/worker/parked_head.h"

namespace moiety {
namespace {

View HostCopyOf(const View& live, std::vector<char>& bytes) {
  bytes.resize(live.bytes());
  return View::Dense(bytes.data(), live.dtype, live.rows, live.cols);
}

}  // namespace

Status ParkedHead::Save(const ParameterTable& table, Device& device) {
  RETURN_IF_ERROR(device.Synchronize());
  std::map<const View*, std::vector<char>> saved;
  for (int index = 0; index < std::ssize(table.parameters()); ++index) {
    const Parameter& parameter = table.parameters()[index];
    const Weight& weight = parameter.storage->weight;
    const View* live = parameter.role == Role::kScales ? &weight.scales : &weight.values;
    if (!table.InDraftHead(index) || saved.contains(live)) continue;
    RETURN_IF_ERROR(device.Transfer(*live, HostCopyOf(*live, saved[live])));
  }
  saved_ = std::move(saved);
  return OkStatus();
}

Status ParkedHead::Restore(Device& device) {
  RETURN_IF_ERROR(device.Synchronize());
  for (auto& [live, bytes] : saved_) {
    RETURN_IF_ERROR(device.Transfer(HostCopyOf(*live, bytes), *live));
  }
  saved_.clear();
  return OkStatus();
}

}  // namespace moiety
