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

// The cores that this process may use, or fewer if `sharers` processes divide the host's.
int CoresFor(int sharers = 1);

// Runs and destroys `work` on a thread that nobody waits for, or at once if none can be had. Exit may cut it off.
void RunAside(std::function<void()> work);

// What `work` returns, or RESOURCE_EXHAUSTED if it ran out of memory or threads.
Status CatchExhaustion(const std::function<Status()>& work);

}  // namespace moiety
