// Passes file descriptors among the ranks of a host, which is how processes share CUDA's virtual memory.
#pragma once

#include <absl/functional/function_ref.h>

#include <vector>

#include "parallel/world.h"

namespace moiety {

// Collective over the whole job, and returns the same status on every rank. Sends `descriptor` to the other ranks of
// `members`, which are on this host and include this one. Calls `use(position in members, descriptor)` with each of
// theirs, and closes it afterwards.
Status ShareDescriptor(World& world, const std::vector<int>& members, int descriptor,
                       absl::FunctionRef<Status(int, int)> use);

}  // namespace moiety
