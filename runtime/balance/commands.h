// What rank 0's half of balancing asks of every rank's half.
#pragma once

#include <cstdint>
#include <tuple>
#include <vector>

#include "eplb/moves.h"

namespace moiety {

// Takes a ReadOrder. Each data-parallel group's first rank replies once to each reading, with its I32 counts; every
// other reply is empty.
inline constexpr char kReadLoadsCommand[] = "balance.read";

struct ReadOrder {
  bool start = false;  // Queue a copy of the counts, and zero them.
  bool wait = false;   // For that copy, and so for the steps before it.
};

// Takes a MoveOrder.
inline constexpr char kMoveCommand[] = "balance.move";

struct MoveOrder {
  int32_t moe_layer = 0;
  std::vector<MovePiece> pieces;  // From live slots into the move buffer.
  std::vector<int32_t> slots;     // If not empty, the layer then switches to these.
  bool wait = false;              // Until the device has done it.

  static auto Fields(auto& self) { return std::tie(self.moe_layer, self.pieces, self.slots, self.wait); }
};

}  // namespace moiety
