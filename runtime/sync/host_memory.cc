#include "runtime/sync/host_memory.h"

#include <absl/strings/str_split.h>

#include <algorithm>
#include <fstream>
#include <limits>
#include <optional>
#include <vector>

#include "core/text.h"

namespace moiety {
namespace {

constexpr int64_t kUnlimited = std::numeric_limits<int64_t>::max();
constexpr int64_t kMarginBytes = 256 << 20;

struct CgroupFiles {
  const char* mount;
  const char* limit;
  const char* usage;
  const char* active_cache;
  const char* inactive_cache;
};

constexpr CgroupFiles kVersion1{"sys/fs/cgroup/memory", "/memory.limit_in_bytes", "/memory.usage_in_bytes",
                                "total_active_file", "total_inactive_file"};
constexpr CgroupFiles kVersion2{"sys/fs/cgroup", "/memory.max", "/memory.current", "active_file", "inactive_file"};

// The number after the word `key`, or without a key the first in the file.
std::optional<int64_t> ReadNumber(const std::string& path, const std::string& key = "") {
  std::ifstream file(path);
  for (std::string word; word != key && file >> word;) {
  }
  int64_t number = 0;
  return file >> number ? std::optional(number) : std::nullopt;
}

// Limits apply from every group above this one too.
int64_t LeftInCgroup(const std::string& root, const CgroupFiles& files, std::string group) {
  int64_t left = kUnlimited;
  while (true) {
    const std::string folder = absl::StrCat(root, files.mount, group);
    const std::optional<int64_t> limit = ReadNumber(folder + files.limit);
    const std::optional<int64_t> usage = ReadNumber(folder + files.usage);
    if (limit && usage) {
      const std::string stat = folder + "/memory.stat";
      const int64_t cache =
          ReadNumber(stat, files.active_cache).value_or(0) + ReadNumber(stat, files.inactive_cache).value_or(0);
      left = std::min(left, *limit - std::max<int64_t>(*usage - cache, 0));
    }
    const size_t slash = group.rfind('/');
    if (slash == std::string::npos) return left;
    group.resize(slash);
  }
}

}  // namespace

int64_t AvailableHostBytes(const std::string& root) {
  const std::optional<int64_t> kibibytes = ReadNumber(root + "proc/meminfo", "MemAvailable:");
  int64_t left = kibibytes ? *kibibytes * 1024 : kUnlimited;
  std::ifstream groups(root + "proc/self/cgroup");
  for (std::string line; std::getline(groups, line);) {
    const std::vector<std::string> fields = absl::StrSplit(line, absl::MaxSplits(':', 2));
    if (fields.size() != 3) continue;
    if (fields[1].empty()) left = std::min(left, LeftInCgroup(root, kVersion2, fields[2]));
    if (fields[1] == "memory") left = std::min(left, LeftInCgroup(root, kVersion1, fields[2]));
  }
  return std::max<int64_t>(left, 0);
}

Status RequireHostBytes(int64_t bytes, const std::string& advice) {
  const int64_t spare = std::max<int64_t>(AvailableHostBytes() - kMarginBytes, 0);
  if (bytes <= spare) return OkStatus();
  return absl::ResourceExhaustedError(absl::StrCat("staging needs ", BytesText(bytes), " more host memory, but only ",
                                                   BytesText(spare), " can be spared; ", advice));
}

}  // namespace moiety
