// The rank commands with which rank 0's Balancer drives the RankBalancer of every rank.
#pragma once

#include <cstdint>
#include <vector>

#include "eplb/moves.h"
#include "runtime/engine/command.h"

namespace moiety {

// Queues a copy of the device's counts of tokens per expert to the host, and zeroes the counts.
inline constexpr StepCommand<NoRequest> kCopyLoads{"copy expert loads"};
// Waits for that copy. The first rank of each data-parallel group replies with its counts, as [MoE layer][expert], and
// the other ranks with none.
inline constexpr BackgroundCommand<NoRequest, std::vector<int32_t>> kFetchLoads{"fetch expert loads"};

struct MoveOrder {
  int32_t moe_layer = 0;
  std::vector<MovePiece> pieces;  // To be sent from live expert slots to the receivers' move buffers.
  std::vector<int32_t> slots;     // If not empty, the layer then switches to this expert for each expert slot.
  bool wait = false;              // Return only when the device has done all that.
};

inline constexpr StepCommand<MoveOrder> kMoveExperts{"move experts"};

}  // namespace moiety
