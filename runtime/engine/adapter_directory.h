// What the scheduler knows of adapters: their names, their versions and the adapter slots that hold them.
#pragma once

#include <cstdint>
#include <string>

#include "core/status.h"
#include "lora/target.h"

namespace moiety {

struct AdapterVersion {
  uint64_t id = 0;      // Identifies these exact weights in prefix-cache keys. Never 0, and never reused.
  int64_t version = 0;  // The user's number, which labels tokens.
  LoraStages stages = LoraStages::kAll;
};

// The answer to a request for an adapter slot.
struct SlotClaim {
  enum class State {
    kReady,
    kLoading,     // An adapter slot is being filled with this version.
    kNoFreeSlot,  // Every adapter slot is claimed or being filled.
  };
  State state = State::kReady;
  int slot = -1;  // Set if ready.
};

// Except for CheckLoaded, the step thread calls these for every request or step, so they must be quick, even when they
// refuse. Filling an adapter slot belongs in an engine hook.
class AdapterDirectory {
 public:
  virtual ~AdapterDirectory() = default;

  // Any thread. Refuses an unknown name before the request is queued, and may take the time to suggest a similar one.
  virtual Status CheckLoaded(const std::string& /*name*/) const { return OkStatus(); }

  // The current version of `name`. It stays available until the matching Release, even if it is replaced or unloaded.
  virtual StatusOr<AdapterVersion> Acquire(const std::string& name) = 0;
  virtual void Release(uint64_t id) = 0;

  // A ready claim keeps the adapter slot from being rewritten until the matching ReleaseSlot. The scheduler calls that
  // once no step in flight reads the adapter slot, and before its last Release. Any other answer holds nothing, and the
  // scheduler asks again at the next step. An error fails the requests that wait for this version.
  virtual StatusOr<SlotClaim> ClaimSlot(uint64_t id) = 0;
  virtual void ReleaseSlot(uint64_t id) = 0;
};

}  // namespace moiety
