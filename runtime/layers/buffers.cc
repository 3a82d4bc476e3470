#include "runtime/layers/buffers.h"

#include <cmath>

namespace moiety {
namespace {

Status FillRopeTable(const RopeConfig& rope, View on_device, Device& device) {
  const size_t pairs = rope.frequencies.size();
  std::vector<float> table(on_device.elements());
  for (int64_t position = 0; position < on_device.rows; ++position) {
    float* row = table.data() + position * on_device.cols;
    for (size_t pair = 0; pair < pairs; ++pair) {
      const float angle = static_cast<float>(position) * rope.frequencies[pair];  // Rounded to F32, as trainers do.
      row[pair] = rope.magnitude * std::cos(angle);
      row[pairs + pair] = rope.magnitude * std::sin(angle);
    }
  }
  return device.Transfer(View::Dense(table.data(), DType::kF32, on_device.rows, on_device.cols), on_device);
}

}  // namespace

void LayerBuffers::Plan(const BufferSpecs& specs, int64_t positions, int64_t rows, Arena& arena) {
  rope_configs_ = specs.ropes;
  ropes_.resize(specs.ropes.size());
  row_buffers_.resize(specs.row_buffers.size());
  for (size_t i = 0; i < ropes_.size(); ++i) {
    ropes_[i].pairing = specs.ropes[i].pairing;
    arena.Plan(ropes_[i].table, DType::kF32, positions, specs.ropes[i].width());
  }
  for (size_t i = 0; i < row_buffers_.size(); ++i) {
    arena.Plan(row_buffers_[i], specs.row_buffers[i].dtype, rows, specs.row_buffers[i].width);
  }
}

Status LayerBuffers::FillRopes(Device& device) const {
  for (size_t i = 0; i < ropes_.size(); ++i) RETURN_IF_ERROR(FillRopeTable(rope_configs_[i], ropes_[i].table, device));
  return OkStatus();
}

}  // namespace moiety
