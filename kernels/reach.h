// Lists the cache entries that a row attends to under sparse or latent attention. Both back ends use this list, so they
// sum the entries in the same order.
#pragma once

#include <algorithm>

#include "kernels/sparse_args.h"

namespace moiety {

// A row's list has the tokens of its sliding window, from `recent`, and then its selected entries of `past` (all
// visible ones, if there is no selection). The fields are those of GatheredAttentionArgs.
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
  // Whether the list of each row of a sequence is a prefix of the next row's, so that rows can share what they load.
  constexpr bool same_for_all_rows() const { return window == 0 && selection.data == nullptr; }

  // Entry `index` of the list for `row` of the step, which is at `position` of `sequence`.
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
