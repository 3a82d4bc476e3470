// How much memory Linux will let this process have.
#pragma once

#include <string>

#include "kernels/device.h"

namespace moiety::cpu {

// The tightest of the machine and of every control group (v1 or v2) around the process. File caches count as free.
// `root` goes before /proc and /sys.
MemoryInfo HostMemory(const std::string& root = "");

}  // namespace moiety::cpu
