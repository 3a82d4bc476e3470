// Which state pages a sequence's rows read and write in one call of Backend::Recurrence. Both back ends follow it.
#pragma once

#include <algorithm>

#include "kernels/recurrent_args.h"

namespace moiety {

// One sequence's rows in a step. "Page i" is the sequence's page for positions 64 i to 64 i + 63.
struct RecurrentRun {
  int first_row = 0;
  int rows = 0;
  int position = 0;  // Of the first row.
  int sequence = -1;
  bool decodes = false;  // Then all rows but the first are drafts.
  int replayed = 0;      // Tokens before the first row that the source page's matrices lack.
  int lag = kStateLag;   // Decode rows store the matrices once they replay this many tokens. It changes no result.

  constexpr int end() const { return position + rows; }
  constexpr int RowOf(int token) const { return first_row + token - position; }
  // The page that the run starts from. At position 0 it starts from zeros, and this is 0.
  constexpr int source_page() const { return (position - 1) / kStatePageSize; }
  constexpr int first_page() const { return position / kStatePageSize; }
  constexpr int last_page() const { return (end() - 1) / kStatePageSize; }

  constexpr int first() const { return position - replayed; }

  // `count` is how many tokens the source page's matrices include. It is clamped, since warm-up steps run on pages that
  // were never written.
  constexpr void StartFrom(const RecurrentShape& shape, int count) {
    replayed = position - std::clamp(count, std::max(position - kStateLag - shape.drafts, 0), position);
  }

  // How many tokens the matrices of page i include after the run.
  constexpr int CountOf(int i) const {
    if (!decodes) return std::min(end(), (i + 1) * kStatePageSize);
    if (position <= i * kStatePageSize) return i * kStatePageSize + 1;
    return replayed < lag ? first() : position + 1;
  }
  constexpr bool StoresAfter(int token) const {
    return token >= position && token + 1 == CountOf(token / kStatePageSize);
  }
  // The positions whose inputs the run writes to the ring of page i.
  constexpr Range InputsOf(const RecurrentShape& shape, int i) const {
    const int begin = std::max(CountOf(i) - (shape.taps - 1), position > i * kStatePageSize ? position : 0);
    return {begin, std::min(end(), (i + 1) * kStatePageSize) - begin};
  }
};

}  // namespace moiety
