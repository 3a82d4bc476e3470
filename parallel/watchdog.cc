#include "parallel/watchdog.h"

#include <algorithm>
#include <chrono>
#include <cmath>
#include <condition_variable>
#include <mutex>
#include <utility>

namespace moiety {

std::jthread TickEvery(double seconds, std::function<void()> tick) {
  return std::jthread([period = std::chrono::duration<double>(seconds), tick = std::move(tick)](std::stop_token stop) {
    std::mutex mutex;
    std::condition_variable_any woken;
    std::unique_lock lock(mutex);
    while (!woken.wait_for(lock, stop, period, [&stop] { return stop.stop_requested(); })) tick();
  });
}

Watchdog::Watchdog(World& world, double seconds, std::string complaint) {
  if (std::isinf(seconds)) return;
  const double period = std::min(1.0, seconds / 10);
  thread_ = TickEvery(period, [this, &world, seconds, period, complaint = std::move(complaint), seen = uint64_t{0},
                               waited = 0.0]() mutable {
    const uint64_t edges = edges_;
    waited = edges == std::exchange(seen, edges) && edges % 2 == 1 ? waited + period : 0;
    if (waited >= seconds) world.Abort(complaint);
  });
}

}  // namespace moiety
