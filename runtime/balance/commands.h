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

// Pieces of experts, to go from live expert slots to the receivers' move buffers.
struct MovePart {
  int32_t moe_layer = 0;
  std::vector<MovePiece> pieces;
};

// Marks the end of the work that the device has been given so far.
inline constexpr StepCommand<NoRequest> kMarkQueue{"mark the device's queue"};
// Waits for the work before that mark, and then copies the rank's pieces outside its device's queue, so that no step
// waits for them. A piece goes straight to its move buffer if that is in reach, and otherwise to the rank's outbox. The
// reply says whether any went there.
inline constexpr BackgroundCommand<MovePart, bool> kCopyExperts{"copy experts"};
// Queues the messages that take that part's pieces from the outboxes to the move buffers, and then a mark.
inline constexpr StepCommand<MovePart> kSendExperts{"send experts"};

struct LayerSwitch {
  int32_t moe_layer = 0;
  std::vector<int32_t> slots;  // The new expert of each expert slot.
};

// Waits for the work before the mark, and then reserves what the experts in the move buffer will take in their expert
// slots (Device::MakeRoom). RESOURCE_EXHAUSTED leaves everything as it was.
inline constexpr BackgroundCommand<LayerSwitch> kMakeRoomForExperts{"make room for experts"};
// Queues the copies from the move buffers into the expert slots, and the routers' new table.
inline constexpr StepCommand<LayerSwitch> kSwitchLayer{"switch a layer's experts"};
// Waits on the main thread for all that the device has been given, and ends the job if that stalls.
inline constexpr StepCommand<NoRequest> kFinishMoves{"finish moves"};

}  // namespace moiety
