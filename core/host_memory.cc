#include "core/host_memory.h"

#include <absl/strings/match.h>
#include <absl/strings/str_split.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <fstream>
#include <optional>
#include <sstream>
#include <vector>

#include "core/text.h"

namespace moiety {
namespace {

constexpr int64_t kMarginBytes = 256 << 20;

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

void ApplyLimits(const std::string& root, const GroupFiles& files, std::string group, HostMemoryInfo& info) {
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

HostMemoryInfo HostMemory(const std::string& root) {
  const auto machine = [&](const char* key, int pages) {
    const std::optional<int64_t> kibibytes = ReadNumber(root + "/proc/meminfo", key);
    return kibibytes ? *kibibytes * 1024 : sysconf(pages) * sysconf(_SC_PAGESIZE);
  };
  HostMemoryInfo info = {machine("MemAvailable:", _SC_AVPHYS_PAGES), machine("MemTotal:", _SC_PHYS_PAGES)};
  std::ifstream groups(root + "/proc/self/cgroup");
  for (std::string line; std::getline(groups, line);) {
    const std::vector<std::string> fields = absl::StrSplit(line, absl::MaxSplits(':', 2));  // id, controllers, path
    if (fields.size() < 3) continue;
    if (fields[1].empty()) ApplyLimits(root, kVersion2, fields[2], info);
    if (absl::StrContains(fields[1], "memory")) ApplyLimits(root, kVersion1, fields[2], info);
  }
  return info;
}

Status RequireHostBytes(int64_t bytes, const std::string& purpose, const std::string& advice) {
  const int64_t spare = std::max<int64_t>(HostMemory().free_bytes - kMarginBytes, 0);
  if (bytes <= spare) return OkStatus();
  return absl::ResourceExhaustedError(absl::StrCat(purpose, " needs ", BytesText(bytes), " more host memory, but only ",
                                                   BytesText(spare), " can be spared; ", advice));
}

StatusOr<std::shared_ptr<void>> AllocatePages(int64_t bytes) {
  void* const data = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (data == MAP_FAILED) return absl::ResourceExhaustedError("the host has no room for " + BytesText(bytes));
  madvise(data, bytes, MADV_HUGEPAGE);
  // MAP_POPULATE would hold up every other thread that maps memory.
  const int64_t page = sysconf(_SC_PAGESIZE);
  for (int64_t at = 0; at < bytes; at += page) static_cast<volatile char*>(data)[at] = 0;
  return std::shared_ptr<void>(data, [bytes](void* start) { munmap(start, bytes); });
}

}  // namespace moiety
