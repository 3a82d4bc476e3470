// Spreading independent pieces of host work over threads.
#pragma once

#include <cstdint>
#include <functional>

#include "core/status.h"

namespace moiety {

// Calls `work(thread, index)` for the indices below `count`, on at most `threads` threads, the caller's among them.
// Stops early after an error, and returns that of the lowest index.
Status ParallelFor(int64_t count, int threads, const std::function<Status(int thread, int64_t index)>& work);

}  // namespace moiety
