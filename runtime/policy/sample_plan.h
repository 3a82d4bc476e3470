// Chooses the elements of the base weights that are compared with a trainer's. The choice is seeded and depends on the
// model alone, so every rank makes the same one under every layout and expert placement.
#pragma once

#include <cstdint>
#include <vector>

#include "runtime/weights/parameter_table.h"

namespace moiety {

// Neighbouring elements of a matrix, along a row or down a column. Columns count inputs, even where a byte holds two.
struct SampleLine {
  int64_t row = 0;
  int64_t col = 0;
  int64_t count = 0;
  bool vertical = false;
};

// A vector is sampled whole. A matrix gives one whole row and one whole column, which cross any changed row or column,
// such as the embedding of a new token. Routed experts are too many for that, so each gives a few short lines. Those
// are at the same places in all experts of a layer, which lets one strided copy fetch a line from all of them.
//
// The whole sample is an array, ordered by parameter, then by expert, then by line.
class SamplePlan {
 public:
  explicit SamplePlan(const ParameterTable& table);

  // Empty for scales, which are read with their codes, and for the draft head, which changes no output.
  const std::vector<SampleLine>& lines(int parameter) const { return entries_[parameter].lines; }
  // Where the elements of one matrix lie in the whole sample.
  Range RangeOf(int parameter, int expert) const;
  int64_t size() const { return size_; }

 private:
  struct Entry {
    std::vector<SampleLine> lines;
    Range first_matrix;
  };

  std::vector<Entry> entries_;
  int64_t size_ = 0;
};

}  // namespace moiety
