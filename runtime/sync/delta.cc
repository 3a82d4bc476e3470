#include "runtime/sync/delta.h"

#include <algorithm>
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
  return OkStatus();
}

Range Delta::ChangesAround(View window, const Indexing& indexing) const {
  const int64_t begin = FirstChangeFrom(indexing.first);
  return {begin, FirstChangeFrom(indexing.Of(window.rows - 1, window.cols - 1) + 1) - begin};
}

bool Delta::Touches(View window, const Indexing& indexing) const { return ChangesAround(window, indexing).size > 0; }

void Delta::Apply(View window, const Indexing& indexing) const {
  const int64_t size = SizeOf(spec_->dtype);
  const bool transposed =
      indexing.col_step == indexing.row_step ? window.cols > 1 : indexing.col_step > indexing.row_step;
  const auto [inner_step, outer_step] = std::minmax(indexing.col_step, indexing.row_step);
  const Range changes = ChangesAround(window, indexing);
  for (int64_t change = changes.begin; change < changes.end(); ++change) {
    const int64_t offset = static_cast<int64_t>(Index(change)) - indexing.first;
    const int64_t outer = offset / outer_step;
    const int64_t inner = offset % outer_step / inner_step;
    const int64_t row = transposed ? inner : outer;
    const int64_t col = transposed ? outer : inner;
    if (row >= window.rows || col >= window.cols || offset % outer_step % inner_step != 0) continue;
    std::memcpy(window.as<char>() + (row * window.stride + col) * size, values() + change * size, size);
  }
}

}  // namespace moiety
