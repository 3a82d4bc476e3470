#include "parallel/wait.h"

#include <algorithm>
#include <thread>

namespace moiety {

double Backoff::Pause() {
  using std::chrono::microseconds;
  const auto waited = std::chrono::duration_cast<microseconds>(std::chrono::steady_clock::now() - start_);
  if (waited < microseconds(100)) {
    std::this_thread::yield();
  } else {
    std::this_thread::sleep_for(std::min(waited / 32, microseconds(2000)));
  }
  return std::chrono::duration<double>(waited).count();
}

void Await(Event& event, World& world) {
  // The usual cause of a stalled device is a dead peer. This deadline is longer than the heartbeat's, so that the
  // heartbeat names that peer first.
  const double deadline = 2 * world.timeout_seconds();
  for (Backoff backoff;;) {
    const StatusOr<bool> done = event.Done();
    if (!done.ok())
      world.Abort(absl::StrCat("the device of rank ", world.rank(), " failed: ", done.status().message()));
    if (*done) return;
    if (backoff.Pause() > deadline) {
      world.Abort(absl::StrCat("the device of rank ", world.rank(), " did not finish a step in ", deadline,
                               " s (twice --rank-timeout)"));
    }
  }
}

}  // namespace moiety
