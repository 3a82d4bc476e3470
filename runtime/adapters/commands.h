// What the registry asks of every rank's store.
#pragma once

#include <cstdint>
#include <string>
#include <tuple>
#include <vector>

namespace moiety {

// Takes SlotOrders, and replies with a vector of SlotReport, one for each slot.
inline constexpr const char* kAdapterSlotsCommand = "adapter_slots";
// Takes a bool: whether the base weights will be discarded. Returns once nothing touches the device's weights.
inline constexpr const char* kAdapterSleepCommand = "adapter_sleep";
// Takes a bool: whether the slots lost their contents. Returns once they are whole again.
inline constexpr const char* kAdapterWakeCommand = "adapter_wake";
inline constexpr const char* kAdapterBytesCommand = "adapter_bytes";

struct SlotLoad {
  uint64_t id = 0;
  int64_t slot = 0;
};

struct SlotOrders {
  std::vector<SlotLoad> loads;
  std::vector<uint64_t> drops;  // Ids to forget, after the loads have started.

  bool empty() const { return loads.empty() && drops.empty(); }
  static auto Fields(auto& self) { return std::tie(self.loads, self.drops); }
};

struct SlotReport {
  bool loading = false;
  std::string error;  // Of the last load.

  static auto Fields(auto& self) { return std::tie(self.loading, self.error); }
};

}  // namespace moiety
