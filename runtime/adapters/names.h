// The table of adapter names on rank 0, and the limits on what the names may keep in host memory.
#pragma once

#include <cstdint>
#include <map>
#include <mutex>
#include <optional>
#include <string>
#include <unordered_map>
#include <utility>
#include <vector>

#include "core/status.h"

namespace moiety {

// 0 means no limit.
struct HostAdapterLimits {
  int names = 0;      // --max-cpu-loras
  int64_t bytes = 0;  // --max-cpu-lora-bytes
};

// The adapter version that a name stands for.
struct NamedVersion {
  uint64_t id = 0;
  int64_t version = 0;
  int64_t host_bytes = 0;
};

// The step thread makes all changes. Any thread may read, so that a refusal need not wait for a step or delay one.
class AdapterNames {
 public:
  explicit AdapterNames(HostAdapterLimits limits) : limits_(limits) {}

  std::optional<NamedVersion> Find(const std::string& name) const;
  // Sorted by name.
  std::vector<std::pair<std::string, NamedVersion>> List() const;

  // The error for a name that Find does not know.
  static Status NotFound(const std::string& name);
  // That error if it applies, with a similar name if there is one. Too slow for the step thread.
  Status CheckKnown(const std::string& name) const;
  // Refuses a malformed name, or a new version of `host_bytes` that would exceed a limit. A version that takes no more
  // memory than the one that it frees is never refused.
  Status CheckPush(const std::string& name, int64_t host_bytes) const;
  // The same for a second name for `source`. A copy takes no memory until one of its names is pushed again. It is
  // refused if that push would not fit, so that the error stops the copy and not the training step.
  Status CheckCopy(const std::string& name, const NamedVersion& source) const;

  // Both return the id that the name stood for before, or 0.
  uint64_t Set(const std::string& name, const NamedVersion& version);
  uint64_t Erase(const std::string& name);

 private:
  // The caller holds `mutex_`.
  Status CheckGrowth(const std::string& name, int64_t added_bytes) const;
  void DropReference(const NamedVersion& version);

  const HostAdapterLimits limits_;
  mutable std::mutex mutex_;
  std::map<std::string, NamedVersion> names_;
  std::unordered_map<uint64_t, int> names_per_id_;
  int64_t host_bytes_ = 0;  // A version with several names counts once.
};

}  // namespace moiety
