// The changed elements of a tensor, as they were sent: ascending indices, then values.
#pragma once

#include <cstddef>
#include <cstdint>

#include "core/view.h"
#include "runtime/sync/manifest.h"

namespace moiety {

// In Touches and Apply, element (r, c) of `window` has the index first + r * row_step + c in the tensor.
class Delta {
 public:
  explicit Delta(const Arrival& arrival) : spec_(arrival.spec), data_(arrival.data) {}

  // Refuses indices out of order or range, NaN and infinity. The other calls need it to have passed.
  Status Check() const;
  // Whether anything changes in the rows of the tensor that `window` has a part of.
  bool Touches(View window, int64_t first, int64_t row_step) const;
  // `window` is host memory.
  void Apply(View window, int64_t first, int64_t row_step) const;

 private:
  uint64_t Index(int64_t change) const;
  int64_t FirstChangeFrom(int64_t index) const;
  const std::byte* values() const { return data_ + spec_->changed * index_bytes_; }

  const TensorSpec* spec_;
  const std::byte* data_;
  int64_t index_bytes_ = spec_->index_bytes();
};

}  // namespace moiety
