// Presents each expert of one MoE layer on this rank as a flat sequence of bytes, so that a move can be cut anywhere.
#pragma once

#include <algorithm>
#include <cstdint>
#include <vector>

#include "core/view.h"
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

}  // namespace moiety
