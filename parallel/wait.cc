#include "parallel/wait.h"

#include <algorithm>
#include <cmath>
#include <thread>

namespace moiety {
namespace {

// The usual cause of a stalled device is a dead peer. This deadline is longer than the heartbeat's, so that the
// heartbeat names that peer first.
double DeviceDeadline(const World& world) { return 2 * world.timeout_seconds(); }

std::string StallMessage(const World& world) {
  return absl::StrCat("the device of rank ", world.rank(), " did not finish a step in ", DeviceDeadline(world),
                      " s (twice --rank-timeout)", world.size() > 1 ? "; `moiety check` tries the links" : "");
}

}  // namespace

double Backoff::Pause() {
  using std::chrono::microseconds;
  const auto waited = std::chrono::duration_cast<microseconds>(std::chrono::steady_clock::now() - start_);
  if (waited < microseconds(100)) {
    std::this_thread::yield();
  } else {
    std::this_thread::sleep_for(std::min(waited / 32, longest_));
  }
  return std::chrono::duration<double>(waited).count();
}

void Await(Event& event, World& world, Backoff backoff) {
  while (true) {
    const StatusOr<bool> done = event.Done();
    if (!done.ok())
      world.Abort(absl::StrCat("the device of rank ", world.rank(), " failed: ", done.status().message()));
    if (*done) return;
    if (backoff.Pause() > DeviceDeadline(world)) world.Abort(StallMessage(world));
  }
}

Status Synchronize(Device& device, World& world) {
  Watchdog watchdog = DeviceWatchdog(device, world);
  const Watchdog::Scope watched(watchdog);
  return device.Synchronize();
}

Watchdog DeviceWatchdog(const Device& device, World& world) {
  return {world, device.is_gpu() && world.size() > 1 ? DeviceDeadline(world) : HUGE_VAL, StallMessage(world)};
}

}  // namespace moiety
