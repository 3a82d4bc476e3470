// Presents each expert of one MoE layer on this rank as a flat sequence of bytes, so that a move can be cut anywhere.
#pragma once

#include <algorithm>
#include <cstdint>
#include <vector>

#include "core/view.h"
#include "runtime/balance/flags.h"
#include "runtime/weights/parameter_table.h"

namespace moiety {

// An expert's bytes are its values and scales in each of the layer's weight arrays, one after the other. So whatever a
// model declares for each expert slot moves with the expert. Shared experts that every rank holds never move, and are
// left out.
class ExpertMemory {
 public:
  ExpertMemory(const ParameterTable& table, int moe_layer) {
    for (const Storage& storage : table.storages()) {
      if (storage.moe_layer != moe_layer || storage.first_slot > 0) continue;
      const Weight& weight = storage.weight;
      for (const View& part : {weight.values, weight.scales}) {
        if (part.elements() == 0) continue;
        parts_.push_back(View::Dense(part.data, DType::kU8, weight.count, part.bytes() / weight.count));
        expert_bytes_ += parts_.back().cols;
      }
    }
  }

  int64_t expert_bytes() const { return expert_bytes_; }

  // Calls visit(offset, live) for each contiguous piece of the bytes `range` of one of this rank's expert slots.
  template <typename Visit>
  void ForEachRun(int local_slot, Range range, Visit visit) const {
    int64_t start = 0;
    for (const View& part : parts_) {
      const int64_t begin = std::max(range.begin, start);
      const int64_t bytes = std::min(range.end(), start + part.cols) - begin;
      if (bytes > 0) visit(begin, part.Rows(local_slot, 1).Cols(begin - start, bytes).Shaped(1, bytes));
      start += part.cols;
    }
  }

 private:
  std::vector<View> parts_;  // U8 [this rank's expert slots, bytes]
  int64_t expert_bytes_ = 0;
};

// The size of a rank's move buffer, which has room for the largest expert in each of the rank's expert slots.
inline int64_t MoveBufferBytes(const ParameterTable& table) {
  int64_t expert_bytes = 0;
  for (int layer = 0; layer < std::ssize(table.placement().layers); ++layer) {
    expert_bytes = std::max(expert_bytes, ExpertMemory(table, layer).expert_bytes());
  }
  return table.placement().slots_per_rank() * expert_bytes;
}

// The most that a rank sends or receives in one part of a move, and so the size of its outbox. It is even, since a
// device may not be able to copy half a BF16 value.
inline int64_t MoveBytesPerStep(const EngineOptions& options, const ParameterTable& table) {
  const int64_t wanted = options.eplb_move_bytes > 0 ? options.eplb_move_bytes : kDefaultEplbMoveBytes;
  return std::max<int64_t>(std::min(wanted, MoveBufferBytes(table)) / 2 * 2, 2);
}

}  // namespace moiety
