// Host memory in large amounts. Linux answers too large a demand by killing a process, so we ask first.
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

// The tightest of the machine and of every control group (v1 or v2) around the process. File caches count as free.
// `root` goes before /proc and /sys.
HostMemoryInfo HostMemory(const std::string& root = "");

// RESOURCE_EXHAUSTED, naming `purpose` and ending in `advice`, unless `bytes` more fit with a margin.
Status RequireHostBytes(int64_t bytes, const std::string& purpose, const std::string& advice);

// Zeroed pages that exist already. They are huge ones where Linux has them, which are several times faster to get.
StatusOr<std::shared_ptr<void>> AllocatePages(int64_t bytes);

}  // namespace moiety
