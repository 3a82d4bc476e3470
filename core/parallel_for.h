// Spreading independent pieces of host work over threads.
#pragma once

#include <atomic>
#include <cstdint>
#include <functional>

#include "core/status.h"

namespace moiety {

struct Crew {
  int threads = 1;  // At most, and the caller's among them.
  const std::atomic<bool>* cancelled = nullptr;
};

// Calls `work(thread, index)` for the indices below `count`. Stops early after an error, and returns that of the lowest
// index; or CANCELLED, or RESOURCE_EXHAUSTED as CatchExhaustion does.
Status ParallelFor(int64_t count, const Crew& crew, const std::function<Status(int thread, int64_t index)>& work);

// What `work` returns, or RESOURCE_EXHAUSTED if it ran out of memory or threads.
Status CatchExhaustion(const std::function<Status()>& work);

}  // namespace moiety
