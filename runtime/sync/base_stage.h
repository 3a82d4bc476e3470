// One rank's share of a push of base weights, from the manifest to live memory.
#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <tuple>
#include <unordered_map>
#include <vector>

#include "core/parallel_for.h"
#include "runtime/sync/checksum.h"
#include "runtime/sync/manifest.h"
#include "runtime/weights/loader.h"

namespace moiety {

// What a rank makes of some declared tensors, with an entry for each.
struct Needs {
  std::vector<uint8_t> needed;
  std::vector<std::string> stored_dtypes;  // Empty for a tensor that the model skips.

  static auto Fields(auto& self) { return std::tie(self.needed, self.stored_dtypes); }
};

// The placement must stay frozen for its life. Calls come from one thread at a time, which may be any but for Apply.
class BaseStage {
 public:
  // It takes up to `device_bytes` of the device, and pinned host memory for the rest. In place it takes neither.
  BaseStage(const ParameterTable& table, Device& device, bool in_place, int64_t device_bytes);

  // Refuses unknown, repeated and misshapen tensors.
  StatusOr<Needs> Declare(std::span<const TensorSpec> specs);
  // Refuses a missing tensor: any, or if `partial` only one that a declared tensor needs.
  Status RequireComplete(bool partial) const {
    return partial ? coverage_.RequireCompanions() : coverage_.RequireAll();
  }
  bool has_draft_head() const { return coverage_.has_draft_head(); }
  // The host memory that staging what has been declared will take.
  int64_t awaited_host_bytes() const;

  // Checks, converts and cuts all tensors declared since the last call; in place, into live memory. Returns, for each
  // that is a delta, this rank's part of its checksum.
  StatusOr<std::vector<uint64_t>> Stage(const std::vector<Arrival>& arrivals, const ThreadLimit& thread_limit);

  // Queues the copies into live memory. The stage must live until they are done.
  void Apply();

 private:
  struct Task;
  struct Copy {
    View staged;
    View live;
    bool on_host = false;
  };

  StatusOr<std::vector<Task>> PlanTasks(const std::vector<Arrival>& arrivals,
                                        const std::vector<HostTensor>& dense) const;
  Status Place(std::vector<Task>& tasks);
  StatusOr<Copy> Take(View live, int64_t bytes_to_come);
  Status Run(Task& task, Range rows, Scratch& scratch);

  const ParameterTable& table_;
  Device& device_;
  bool in_place_;
  int64_t device_bytes_;
  int64_t awaited_bytes_ = 0;
  Coverage coverage_;

  std::vector<Buffer> buffers_;
  char* free_ = nullptr;  // The rest of the last buffer.
  int64_t free_bytes_ = 0;
  bool free_on_host_ = false;
  std::unordered_map<void*, View> new_values_;  // By live address: where what it will hold is now.
  std::vector<Copy> copies_;
};

}  // namespace moiety
