// Measures and allocates large amounts of host memory. Linux kills a process that takes too much, so callers check
// first.
#pragma once

#include <cstdint>
#include <memory>
#include <string>

#include "core/status.h"

namespace moiety {

struct HostMemoryInfo {
  int64_t free_bytes = 0;
  int64_t total_bytes = 0;
};

// The smallest figures among the machine and every control group (v1 or v2) that contains the process. File caches
// count as free. Tests set `root` to a folder that holds their own /proc and /sys.
HostMemoryInfo HostMemory(const std::string& root = "");

// OK if `bytes` more fit with a margin. Otherwise RESOURCE_EXHAUSTED, with a message that has `purpose` and `advice`.
Status RequireHostBytes(int64_t bytes, const std::string& purpose, const std::string& advice);

// Zeroed memory whose pages are already faulted in. They are huge pages where Linux offers those, which is faster.
StatusOr<std::shared_ptr<void>> AllocatePages(int64_t bytes);

}  // namespace moiety
