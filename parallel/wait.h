// Waiting for a device or a peer by polling, so that the wait can have a deadline.
#pragma once

#include <chrono>

#include "kernels/device.h"
#include "parallel/world.h"

namespace moiety {

// The pause between two polls. It only yields at first, and later sleeps for a small fraction of the time waited so
// far, which keeps latency low and lets ranks share cores.
class Backoff {
 public:
  // Returns the seconds waited so far.
  double Pause();

 private:
  std::chrono::steady_clock::time_point start_ = std::chrono::steady_clock::now();
};

// Waits until the device reaches `event`. Ends the job if the device fails, or takes over twice --rank-timeout.
void Await(Event& event, World& world);

}  // namespace moiety
