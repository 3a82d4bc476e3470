// Records which bytes of a tensor have arrived, so that an overlap or a gap between chunks is found.
#pragma once

#include <cstdint>
#include <map>
#include <optional>

#include "core/view.h"

namespace moiety {

class ByteLedger {
 public:
  // False, with nothing changed, if any byte of `range` (which is not empty) is already there.
  bool Add(Range range);
  // The first bytes below `size` that are not there.
  std::optional<Range> FirstGap(int64_t size) const;
  // The number of separate ranges, which is what the ledger's memory grows with.
  int64_t stretches() const { return static_cast<int64_t>(ends_.size()); }

 private:
  std::map<int64_t, int64_t> ends_;  // The end of each range, by its start.
};

}  // namespace moiety
