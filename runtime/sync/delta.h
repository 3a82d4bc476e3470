// Reads a delta: the changed elements of one tensor, which a push sends as ascending indices followed by their new
// values.
#pragma once

#include <cstddef>
#include <cstdint>

#include "core/view.h"
#include "runtime/sync/manifest.h"

namespace moiety {

class Delta {
 public:
  explicit Delta(const Arrival& arrival) : spec_(arrival.spec), data_(arrival.data) {}

  // Refuses indices out of order or range. The other calls need it to have passed.
  Status Check() const;
  // `window` is a part of the tensor that `indexing` locates. Returns whether any index lies between those of its first
  // and last elements.
  bool Touches(View window, const Indexing& indexing) const;
  // Writes the changes that fall into `window`, which is host memory.
  void Apply(View window, const Indexing& indexing) const;

 private:
  uint64_t Index(int64_t change) const;
  int64_t FirstChangeFrom(int64_t index) const;
  Range ChangesAround(View window, const Indexing& indexing) const;
  const std::byte* values() const { return data_ + spec_->changed * index_bytes_; }

  const TensorSpec* spec_;
  const std::byte* data_;
  int64_t index_bytes_ = spec_->index_bytes();
};

}  // namespace moiety
