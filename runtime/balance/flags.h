// The defaults and checks of the flags for expert balancing.
#pragma once

#include "core/status.h"
#include "runtime/options/options.h"

namespace moiety {

inline constexpr int kDefaultEplbStepInterval = 3000;
inline constexpr int kDefaultEplbWindowSize = 1000;
inline constexpr int64_t kDefaultEplbMoveBytes = int64_t{128} << 20;

// Refuses flags that make no sense together. It needs no model, so call it before loading one.
Status CheckBalanceFlags(const EngineOptions& options);

}  // namespace moiety
