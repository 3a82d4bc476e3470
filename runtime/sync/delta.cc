#include "runtime/sync/delta.h"

#include <cstring>

#include "core/text.h"

namespace moiety {

uint64_t Delta::Index(int64_t change) const {
  uint32_t narrow = 0;
  uint64_t wide = 0;
  if (index_bytes_ == sizeof(narrow)) {
    std::memcpy(&narrow, data_ + change * sizeof(narrow), sizeof(narrow));
    return narrow;
  }
  std::memcpy(&wide, data_ + change * sizeof(wide), sizeof(wide));
  return wide;
}

int64_t Delta::FirstChangeFrom(int64_t index) const {
  int64_t low = 0;
  for (int64_t high = spec_->changed; low < high;) {
    const int64_t middle = low + (high - low) / 2;
    if (Index(middle) < static_cast<uint64_t>(index)) {
      low = middle + 1;
    } else {
      high = middle;
    }
  }
  return low;
}

Status Delta::Check() const {
  const auto elements = static_cast<uint64_t>(spec_->elements());
  for (int64_t change = 0; change < spec_->changed; ++change) {
    if (Index(change) >= elements || (change > 0 && Index(change) <= Index(change - 1))) {
      return Invalid("the delta of ", Quoted(spec_->name), " has the index ", Index(change), " in place ", change,
                     "; indices must ascend and stay below ", elements);
    }
  }
  if (!AllFinite(values(), spec_->dtype, spec_->changed)) {
    return Invalid("the delta of ", Quoted(spec_->name), " holds NaN or infinity");
  }
  return OkStatus();
}

bool Delta::Touches(View window, int64_t first, int64_t row_step) const {
  return FirstChangeFrom(first) < FirstChangeFrom(first + window.rows * row_step);
}

void Delta::Apply(View window, int64_t first, int64_t row_step) const {
  const int64_t size = SizeOf(spec_->dtype);
  const int64_t end = FirstChangeFrom(first + window.rows * row_step);
  for (int64_t change = FirstChangeFrom(first); change < end; ++change) {
    const int64_t offset = static_cast<int64_t>(Index(change)) - first;
    const int64_t col = offset % row_step;
    if (col >= window.cols) continue;
    std::memcpy(window.as<char>() + (offset / row_step * window.stride + col) * size, values() + change * size, size);
  }
}

}  // namespace moiety
