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

  constexpr int end() const { return position + rows; }
  constexpr int RowOf(int token) const { return first_row + token - position; }
  // The page that the run starts from, unless `position` is 0.
  constexpr int source_page() const { return (position - 1) / kStatePageSize; }
  constexpr int first_page() const { return position / kStatePageSize; }
  constexpr int last_page() const { return (end() - 1) / kStatePageSize; }

  // The first token to compute, given the source page's count. Those before `position` are accepted drafts. Any count
  // gives a valid token, since warm-up steps run on pages that hold anything.
  constexpr int FirstToken(const RecurrentShape& shape, int count) const {
    return std::clamp(count, std::max(position - shape.drafts, 0), position);
  }

  // How many tokens the matrices that the run leaves in page i have taken in.
  constexpr int CountOf(int i) const {
    return decodes ? std::max(position, i * kStatePageSize) + 1 : std::min(end(), (i + 1) * kStatePageSize);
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
