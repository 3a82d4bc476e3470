// Deadlines for calls that block and cannot be polled. A stuck collective stops a GPU's queue, and a launch then blocks
// once the queue is full; NCCL also connects its peers on the calling thread, and retries for over an hour.
#pragma once

#include <atomic>
#include <cstdint>
#include <functional>
#include <string>
#include <thread>

#include "parallel/world.h"

namespace moiety {

// Starts a thread that calls `tick` every `seconds`, until the result is destroyed.
std::jthread TickEvery(double seconds, std::function<void()> tick);

// Ends the job with `complaint` if a watched scope lasts `seconds`, which may be infinite. Time in which the process
// was suspended does not count. One thread makes all calls, and scopes do not nest.
class Watchdog {
 public:
  class Scope {
   public:
    explicit Scope(Watchdog& watchdog) : edges_(watchdog.edges_) { ++edges_; }
    Scope(const Scope&) = delete;
    Scope& operator=(const Scope&) = delete;
    ~Scope() { ++edges_; }

   private:
    std::atomic<uint64_t>& edges_;
  };

  Watchdog(World& world, double seconds, std::string complaint);

 private:
  std::atomic<uint64_t> edges_ = 0;  // How often a scope has begun or ended, so it is odd within one.
  std::jthread thread_;
};

}  // namespace moiety
