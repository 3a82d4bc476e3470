// Waiting by polling, with a deadline.
#pragma once

#include <chrono>

#include "kernels/device.h"
#include "parallel/world.h"

namespace moiety {

// Yields at first, then sleeps for a small share of the time waited, so ranks can share cores.
class Backoff {
 public:
  // Returns the seconds waited so far.
  double Pause();

 private:
  std::chrono::steady_clock::time_point start_ = std::chrono::steady_clock::now();
};

// Ends the job if the device fails, or does not reach the event in time.
void Await(Event& event, World& world);

}  // namespace moiety
