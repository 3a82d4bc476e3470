// What every rank but rank 0 does once it has started.
#pragma once

#include "runtime/worker/worker.h"

namespace moiety {

// Runs rank 0's steps and commands, and returns when rank 0 ends the job.
void FollowLeader(Worker& worker);

}  // namespace moiety
