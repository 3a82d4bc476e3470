// The rank commands with which the engine gives its device memory back, and takes it again.
#pragma once

#include <cstdint>

#include "runtime/engine/command.h"

namespace moiety {

// The API's sleep levels 1 and 2. Both discard the KV cache.
enum class SleepLevel : uint8_t { kMoveWeightsToHost = 1, kDiscardWeights = 2 };

// The API's tags "weights" and "kv_cache". Adapter slots count as weights.
enum class SleepingMemory : uint8_t { kWeights, kKvCache };

// Refuses a sleep that the host has no room for, before anything has been discarded.
inline constexpr StepCommand<SleepLevel> kCheckSleep{"check sleep"};
inline constexpr StepCommand<SleepLevel> kSleep{"sleep"};
inline constexpr StepCommand<SleepingMemory> kWake{"wake"};

}  // namespace moiety
