// Which replica of an expert a route takes. Both back ends' routers follow this rule.
#pragma once

#include <cstdint>

#include "kernels/expert_args.h"

namespace moiety {

// Returns an expert slot. `replicas` is the expert's row of RouteArgs::replicas.
//
// All rows go to a shared expert, so its replicas get even loads although rows prefer the one on their own rank. A
// routed expert may get most of its rows from one rank, so those always take turns among its replicas.
constexpr int ChooseReplica(const int32_t* replicas, bool shared, const RowSenders& senders, int row,
                            uint32_t rotation) {
  if (shared && row % senders.rows_each < senders.staying_rows) {
    const int first = senders.first_slot + row / senders.rows_each * senders.slots_each;
    for (int i = 1; i <= replicas[0]; ++i) {
      if (replicas[i] >= first && replicas[i] < first + senders.slots_each) return replicas[i];
    }
  }
  return replicas[1 + (row + rotation) % replicas[0]];
}

}  // namespace moiety
