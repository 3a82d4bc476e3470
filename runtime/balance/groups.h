// Turns --eplb-groups, which keeps each expert group on one host, into settings for the planner.
#pragma once

#include "core/status.h"
#include "eplb/planner.h"
#include "runtime/worker/worker.h"

namespace moiety {

// Sets the numbers of hosts, expert groups and shared experts, or refuses a layout that cannot keep expert groups
// together. Every rank gets the same answer.
StatusOr<PlanSettings> GroupSettings(Worker& worker);

}  // namespace moiety
