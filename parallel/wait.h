// Waiting for a device or a peer by polling, so that the wait can have a deadline.
#pragma once

#include <chrono>

#include "kernels/device.h"
#include "parallel/watchdog.h"
#include "parallel/world.h"

namespace moiety {

// A peer that still has a heartbeat may be slow rather than stuck, so it gets this many rank timeouts to answer.
inline constexpr int kTimeoutsForLivingPeer = 10;

// The pause between two polls. It only yields at first, and later sleeps for a small fraction of the time waited so
// far, which keeps latency low and lets ranks share cores.
class Backoff {
 public:
  explicit Backoff(std::chrono::microseconds longest = std::chrono::milliseconds(2)) : longest_(longest) {}

  // Returns the seconds waited so far.
  double Pause();

 private:
  std::chrono::microseconds longest_;
  std::chrono::steady_clock::time_point start_ = std::chrono::steady_clock::now();
};

// Waits until the device reaches `event`. Ends the job if the device fails, or takes over twice --rank-timeout.
void Await(Event& event, World& world, Backoff backoff = Backoff());

// Device::Synchronize, with the same deadline. Use it where collectives may be in the queue.
Status Synchronize(Device& device, World& world);

// The same deadline for other calls that may block on the device. It never fires on the CPU, which does the work in
// those calls, nor in a job of one rank, which has no collective to get stuck in.
Watchdog DeviceWatchdog(const Device& device, World& world);

}  // namespace moiety
