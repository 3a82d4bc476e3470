// Works out which tokens each member of a hop needs, so that its messages can leave out the others. The sizes of those
// messages depend on the routes, and NCCL takes sizes from the CPU. So this waits for the device, and no CUDA graph can
// include it.
#pragma once

#include <memory>
#include <span>
#include <vector>

#include "parallel/exchange_hop.h"

namespace moiety {

class RoutedRows {
 public:
  RoutedRows(const HopShape& shape, int routes_per_row, const ExchangeLinks& links, Arena& memory, Arena& host_memory);

  // Device: I32 [HopShape::max_rows, routes], which the caller fills with the expert slots of all members' tokens.
  View slots() const { return slots_; }
  // Member m's tokens are the rows of slots() from starts[m] to starts[m + 1].
  void Find(std::span<const int64_t> starts);

  // The rest is about the last call of Find. This rank passes all its tokens to itself, and they are not in the list.

  // Device: this rank's tokens that the first other member needs, then those that the next needs, and so on.
  View list() const { return list_; }
  // The part of that list for one member.
  Range SentTo(int member) const { return sent_[member]; }
  int64_t ReceivedFrom(int member) const { return received_[member]; }
  // Device: see CombineArgs::places.
  View places() const { return places_; }

 private:
  bool Needs(int member, int64_t row) const;

  HopShape shape_;
  const ExchangeLinks& links_;
  std::unique_ptr<Event> copied_;
  View slots_;
  View host_slots_;
  View tables_;  // Holds `places_`, and then `list_`.
  View host_tables_;
  View places_;
  View list_;
  std::vector<Range> sent_;
  std::vector<int64_t> received_;
};

}  // namespace moiety
