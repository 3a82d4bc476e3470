// Running work on other CPU threads: a parallel loop, and work that nobody waits for.
#pragma once

#include <atomic>
#include <cstdint>
#include <functional>

#include "core/status.h"

namespace moiety {

struct ThreadLimit {
  int threads = 1;                               // The most threads to use, counting the caller's.
  const std::atomic<bool>* cancelled = nullptr;  // Optional. Once it is true, no more work is started.
};

// Calls `work(thread, index)` for every index below `count`, where `thread` numbers the threads from 0. After an error
// it starts no more work, and returns the error of the lowest index. It may also return CANCELLED, or
// RESOURCE_EXHAUSTED as CatchExhaustion does.
Status ParallelFor(int64_t count, const ThreadLimit& thread_limit,
                   const std::function<Status(int thread, int64_t index)>& work);

// How many threads this process should run: the cores in its CPU affinity, but at most an equal share of the host's
// cores among `sharers` processes.
int CoresFor(int sharers = 1);

// Runs `work` and then destroys it on a detached thread, or on the calling thread if no thread can be started. The
// process may exit before it is done.
void RunDetached(std::function<void()> work);

// Returns the status of `work`, or RESOURCE_EXHAUSTED if it throws for lack of memory or threads.
Status CatchExhaustion(const std::function<Status()>& work);

}  // namespace moiety
