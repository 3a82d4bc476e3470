#include "kernels/cpu/host_memory.h"

#include <absl/strings/match.h>
#include <absl/strings/str_split.h>
#include <unistd.h>

#include <algorithm>
#include <fstream>
#include <optional>
#include <sstream>
#include <vector>

namespace moiety::cpu {
namespace {

struct GroupFiles {
  const char* mount;
  const char* limit;
  const char* usage;
  const char* stat_prefix;
};

constexpr GroupFiles kVersion1 = {"/sys/fs/cgroup/memory", "/memory.limit_in_bytes", "/memory.usage_in_bytes",
                                  "total_"};
constexpr GroupFiles kVersion2 = {"/sys/fs/cgroup", "/memory.max", "/memory.current", ""};

// The number after `key` on the line that starts with it.
std::optional<int64_t> ReadNumber(const std::string& path, const std::string& key = "") {
  std::ifstream file(path);
  for (std::string line; std::getline(file, line);) {
    int64_t value = 0;
    if (line.starts_with(key) && std::istringstream(line.substr(key.size())) >> value) return value;
  }
  return std::nullopt;
}

void ApplyLimits(const std::string& root, const GroupFiles& files, std::string group, MemoryInfo& info) {
  while (true) {
    const std::string folder = absl::StrCat(root, files.mount, group);
    if (const std::optional<int64_t> limit = ReadNumber(folder + files.limit)) {
      int64_t used = ReadNumber(folder + files.usage).value_or(0);
      for (const char* cache : {"active_file ", "inactive_file "}) {
        used -= ReadNumber(folder + "/memory.stat", absl::StrCat(files.stat_prefix, cache)).value_or(0);
      }
      info.total_bytes = std::min(info.total_bytes, *limit);
      info.free_bytes = std::min(info.free_bytes, *limit - std::clamp<int64_t>(used, 0, *limit));
    }
    const size_t slash = group.rfind('/');
    if (slash == std::string::npos) return;
    group.resize(slash);
  }
}

}  // namespace

MemoryInfo HostMemory(const std::string& root) {
  const auto machine = [&](const char* key, int pages) {
    const std::optional<int64_t> kibibytes = ReadNumber(root + "/proc/meminfo", key);
    return kibibytes ? *kibibytes * 1024 : sysconf(pages) * sysconf(_SC_PAGESIZE);
  };
  MemoryInfo info = {machine("MemAvailable:", _SC_AVPHYS_PAGES), machine("MemTotal:", _SC_PHYS_PAGES)};
  std::ifstream groups(root + "/proc/self/cgroup");
  for (std::string line; std::getline(groups, line);) {
    const std::vector<std::string> fields = absl::StrSplit(line, absl::MaxSplits(':', 2));  // id, controllers, path
    if (fields.size() < 3) continue;
    if (fields[1].empty()) ApplyLimits(root, kVersion2, fields[2], info);
    if (absl::StrContains(fields[1], "memory")) ApplyLimits(root, kVersion1, fields[2], info);
  }
  return info;
}

}  // namespace moiety::cpu
