// --eplb-groups: keeping each group of experts on one host.
#pragma once

#include "core/status.h"
#include "eplb/planner.h"
#include "runtime/worker/worker.h"

namespace moiety {

// The nodes, groups and shared experts of this engine's plans. Every rank gets the same answer.
StatusOr<PlanSettings> GroupSettings(Worker& worker);

}  // namespace moiety
