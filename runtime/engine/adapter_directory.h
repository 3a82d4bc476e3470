// What the scheduler knows of adapters: names, versions and slots, but no device.
#pragma once

#include <cstdint>
#include <string>

#include "core/status.h"
#include "lora/target.h"

namespace moiety {

struct AdapterVersion {
  uint64_t id = 0;      // Names these very weights in prefix-cache keys: never 0, and never used for others.
  int64_t version = 0;  // The user's number, which labels tokens.
  LoraStages stages = LoraStages::kAll;
};

struct SlotClaim {
  enum class State {
    kReady,
    kLoading,     // A slot is being filled with it.
    kNoFreeSlot,  // Every slot is claimed or being filled.
  };
  State state = State::kReady;
  int slot = -1;  // If ready.
};

// Called on the step thread alone, up to once a request or once a step, so calls only keep books. Copying into a slot
// belongs in an engine hook.
class AdapterDirectory {
 public:
  virtual ~AdapterDirectory() = default;

  // The current version of `name`, which stays loadable until the matching Release, even if it is replaced or
  // unloaded. The error for an unknown name goes to the user as it is.
  virtual StatusOr<AdapterVersion> Acquire(const std::string& name) = 0;
  virtual void Release(uint64_t id) = 0;

  // A ready claim holds the slot, which must not be rewritten until the matching ReleaseSlot. The scheduler releases
  // it only when no step in flight reads it, and before its last Release. Any other answer holds nothing: the scheduler
  // asks again at the next step, unless the request has gone. An error fails the requests that wait for this version.
  virtual StatusOr<SlotClaim> ClaimSlot(uint64_t id) = 0;
  virtual void ReleaseSlot(uint64_t id) = 0;
};

}  // namespace moiety
