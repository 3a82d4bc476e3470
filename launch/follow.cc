#include "launch/follow.h"

#include <chrono>

#include "launch/signals.h"

namespace moiety {

void FollowLeader(Worker& worker) {
  World& world = worker.world();
  // A launcher signals every rank, and rank 0 then ends the job in good order. If the signal reached this rank alone,
  // the job is aborted after the rank timeout.
  const SignalWatch watch(
      [&world](const char* signal) {
        world.Abort(absl::StrCat("rank ", world.rank(), " got ", signal, ", and rank 0 has not ended the job"));
      },
      std::chrono::duration<double>(world.timeout_seconds()));
  worker.Follow();
}

}  // namespace moiety
