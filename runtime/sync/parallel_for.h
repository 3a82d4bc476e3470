// Work on several threads that can fail or be called off.
#pragma once

#include <atomic>
#include <cstddef>
#include <functional>
#include <vector>

#include "core/status.h"

namespace moiety {

struct Crew {
  int threads = 1;
  const std::atomic<bool>* cancelled = nullptr;
};

// Scratch memory that belongs to one thread.
using Scratch = std::vector<std::byte>;

// Runs `work` on each index below `count`, and stops at the first error.
Status ParallelFor(size_t count, const Crew& crew, const std::function<Status(size_t, Scratch&)>& work);

// What `work` returns, or RESOURCE_EXHAUSTED if it ran out of memory or threads.
Status CatchExhaustion(const std::function<Status()>& work);

}  // namespace moiety
