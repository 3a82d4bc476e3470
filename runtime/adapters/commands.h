// The rank commands with which rank 0's AdapterRegistry drives the AdapterStore of every rank.
#pragma once

#include <cstdint>
#include <vector>

#include "runtime/engine/command.h"

namespace moiety {

struct SlotLoad {
  uint64_t id = 0;  // Of an adapter version that every rank keeps.
  int32_t slot = 0;
};

struct SlotLoadEnd {
  int32_t slot = 0;
  bool filled = false;  // On every rank.
};

// Loading an adapter slot takes three commands; see SlotPool. The first and the last only order the load against the
// steps and expert moves in the device's queue, and the copying is all in the second.
inline constexpr StepCommand<std::vector<SlotLoad>> kBeginSlotLoads{"begin adapter slot loads"};
inline constexpr BackgroundCommand<int32_t> kFillSlot{"fill adapter slot"};
inline constexpr StepCommand<SlotLoadEnd> kEndSlotLoad{"end adapter slot load"};

// Loads every adapter slot again, after sleep at level 2 has discarded their contents.
inline constexpr StepCommand<NoRequest> kRefillSlots{"refill adapter slots"};

// Frees the host memory of the adapter version with this id, on the ranks that keep it.
inline constexpr BackgroundCommand<uint64_t> kForgetAdapter{"forget adapter"};

// The device memory that each rank has reserved for adapter slots.
inline constexpr StepCommand<NoRequest, int64_t> kReportAdapterBytes{"report adapter bytes"};

}  // namespace moiety
