// The balancing flags of an engine.
#pragma once

#include "core/status.h"
#include "runtime/options/options.h"

namespace moiety {

inline constexpr int kDefaultEplbStepInterval = 3000;
inline constexpr int kDefaultEplbWindowSize = 1000;
inline constexpr int64_t kDefaultEplbMoveBytes = int64_t{128} << 20;

// Refuses flags that make no sense together. Needs no model, so it comes before loading one.
Status CheckBalanceFlags(const EngineOptions& options);

}  // namespace moiety
