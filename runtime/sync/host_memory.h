// How much host memory a push may still take. Linux answers too large a demand by killing a process, so we ask first.
#pragma once

#include <cstdint>
#include <string>

#include "core/status.h"

namespace moiety {

// The least of what the machine and this process's control groups (a container, a Slurm job) have left, counting file
// caches as free. `root` stands for "/".
int64_t AvailableHostBytes(const std::string& root = "/");

// RESOURCE_EXHAUSTED, ending in `advice`, unless `bytes` fit with a margin.
Status RequireHostBytes(int64_t bytes, const std::string& advice);

}  // namespace moiety
