#include "runtime/sync/byte_ledger.h"

#include <iterator>

namespace moiety {

bool ByteLedger::Add(Range range) {
  const auto next = ends_.lower_bound(range.begin);
  const auto previous = next == ends_.begin() ? ends_.end() : std::prev(next);
  if (next != ends_.end() && next->first < range.end()) return false;
  if (previous != ends_.end() && previous->second > range.begin) return false;

  int64_t end = range.end();
  const bool joins_previous = previous != ends_.end() && previous->second == range.begin;
  if (next != ends_.end() && next->first == end) {
    end = next->second;
    ends_.erase(next);
  }
  ends_[joins_previous ? previous->first : range.begin] = end;
  return true;
}

std::optional<Range> ByteLedger::FirstGap(int64_t size) const {
  auto next = ends_.begin();
  int64_t begin = 0;
  if (next != ends_.end() && next->first == 0) begin = (next++)->second;
  if (begin >= size) return std::nullopt;
  return Range{begin, (next == ends_.end() ? size : next->first) - begin};
}

}  // namespace moiety
