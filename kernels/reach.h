// The cached entries that a row attends to, in the order in which both back ends sum them.
#pragma once

#include <algorithm>

#include "kernels/sparse_args.h"

namespace moiety {

// First come the tokens of the window, then the entries of `past`. The fields are those of GatheredAttentionArgs.
struct Reach {
  int window = 0;
  PagedEntries recent;
  PagedEntries past;
  View selection;

  constexpr int InWindow(int position) const { return std::min(window, position + 1); }
  constexpr int Count(int position) const {
    const int visible = past.entries.data == nullptr ? 0 : past.Visible(position);
    return InWindow(position) + (selection.data == nullptr ? visible : std::min<int>(visible, selection.cols));
  }
  // Whether entry i is the same one for all rows of a sequence that have so many.
  constexpr bool same_for_all_rows() const { return window == 0 && selection.data == nullptr; }

  // Entry `index` of the step's `row`, which is at `position` of `sequence`.
  template <typename T>
  constexpr const T* Entry(int64_t row, int sequence, int position, int index) const {
    index -= InWindow(position);
    if (index < 0) return At<T>(recent, sequence, position + 1 + index);
    if (selection.data != nullptr) index = static_cast<const int32_t*>(selection.data)[row * selection.stride + index];
    return At<T>(past, sequence, index);
  }

 private:
  template <typename T>
  static constexpr const T* At(const PagedEntries& cache, int sequence, int entry) {
    return static_cast<const T*>(cache.entries.data) + cache.RowOf(sequence, entry) * cache.entries.cols;
  }
};

inline Reach ReachOf(const GatheredAttentionArgs& args) {
  return {args.window, args.recent, args.past, args.selection};
}

inline Reach ReachOf(const AttentionBatch& batch, const LatentAttentionArgs& args) {
  return {.past = {args.cache, batch.page_table}, .selection = args.selection};
}

}  // namespace moiety
