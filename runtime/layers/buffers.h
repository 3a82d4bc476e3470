// Device memory that layers declare besides weights, KV caches and scratch: rotary tables, and buffers in which one
// layer leaves a result for a later layer of the same step.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "kernels/arena.h"
#include "runtime/layers/config.h"

namespace moiety {

// A matrix with a row for each row of a step. Layers that declare equal specs share one buffer.
struct RowBufferSpec {
  std::string name;
  DType dtype = DType::kF32;
  int64_t width = 0;

  bool operator==(const RowBufferSpec&) const = default;
};

// What the layers of a model have declared through their Builder.
struct BufferSpecs {
  std::vector<RopeConfig> ropes;
  std::vector<RowBufferSpec> row_buffers;
};

class LayerBuffers {
 public:
  // Reserves room in `arena` for sequences of `positions` tokens and steps of `rows` rows.
  void Plan(const BufferSpecs& specs, int64_t positions, int64_t rows, Arena& arena);
  // Computes the rotary tables. The arena must have been allocated.
  Status FillRopes(Device& device) const;

  // These take the numbers that Builder::DeclareRope and Builder::DeclareRowBuffer returned.
  const Rope& rope(int number) const { return ropes_[number]; }
  View row_buffer(int number, int64_t rows) const { return row_buffers_[number].Rows(0, rows); }

 private:
  std::vector<RopeConfig> rope_configs_;
  std::vector<Rope> ropes_;
  std::vector<View> row_buffers_;
};

}  // namespace moiety
