// One rank's part in a push of base weights: it checks the declared tensors, converts and shards their bytes into
// staging memory, and copies the result over the live weights.
#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <unordered_map>
#include <utility>
#include <vector>

#include "core/parallel_for.h"
#include "runtime/sync/checksum.h"
#include "runtime/sync/device_inbox.h"
#include "runtime/sync/manifest.h"
#include "runtime/weights/loader.h"

namespace moiety {

// A rank's answer to some declared tensors, with an entry for each.
struct Needs {
  std::vector<uint8_t> needed;             // 1 if this rank holds a shard of it.
  std::vector<std::string> stored_dtypes;  // Empty for a tensor that the model skips.
};

// How much of an update survived, where floats were pushed to packed weights. Only one of the ranks that
// hold the same shard counts it, so the ranks' counts add up.
struct QuantisationCounts {
  int64_t elements = 0;
  int64_t changed_codes = 0;  // Elements whose new code differs from the live one.
};

struct StagedBatch {
  std::vector<uint64_t> delta_checksums;  // For each tensor that is a delta, this rank's part of its checksum.
  QuantisationCounts quantised;
};

// Where a push of base weights writes before its commit.
enum class BaseWrite : uint8_t {
  kStaged,   // To a copy.
  kInPlace,  // To the live weights.
  // To the live weights, which are discarded or half written, so that a failure loses nothing. The draft head outlasts
  // a sleep, so it is staged.
  kOverDiscarded,
};

// Experts must not move while it lives. Calls come one at a time, from any thread, except that Apply needs the main
// one.
class BaseStage {
 public:
  // It stages up to `device_bytes` on the device, and the rest in pinned host memory.
  BaseStage(const ParameterTable& table, Device& device, BaseWrite write, int64_t device_bytes);

  // Refuses unknown, repeated and misshapen tensors.
  StatusOr<Needs> Declare(std::span<const TensorSpec> specs);
  // Refuses a missing tensor. If `partial`, only one that a declared tensor needs, as codes need their scales.
  Status RequireComplete(bool partial) const {
    return partial ? coverage_.RequireCompanions() : coverage_.RequireAll();
  }
  bool has_draft_head() const { return coverage_.has_draft_head(); }
  // The host memory that staging what has been declared will take.
  int64_t awaited_host_bytes() const;

  // Ends the batch of the tensors declared so far. The next batch may be declared before Stage is called for this one.
  void EndBatch() { batch_bytes_ = std::exchange(awaited_bytes_, 0); }
  // Checks, converts and shards the last batch that was ended. With an `inbox`, the tensors lie in it, and none is a
  // delta.
  StatusOr<StagedBatch> Stage(const std::vector<Arrival>& arrivals, const ThreadLimit& thread_limit,
                              DeviceInbox* inbox = nullptr);

  // Copies all that has been staged over the live weights, and waits for the device.
  Status Apply();

 private:
  struct Task;

  StatusOr<std::vector<Task>> PlanTasks(const std::vector<Arrival>& arrivals,
                                        const std::vector<HostTensor>& on_host) const;
  bool WritesLive(int parameter) const;
  Status ChooseTargets(std::vector<Task>& tasks);
  // Room for a copy of `live`, in host memory if `free_on_host_` is then set.
  StatusOr<View> AllocateCopy(View live, int64_t bytes_to_come);
  Status RunOnHost(std::span<Task*> tasks, const ThreadLimit& thread_limit);
  static Status RunOnDevice(std::span<Task*> tasks, const std::vector<Arrival>& arrivals, DeviceInbox& inbox,
                            const ThreadLimit& thread_limit);
  Status Run(Task& task, Range rows, Scratch& scratch);
  Status CountChangedCodes(Task& task, Range rows, View codes);

  const ParameterTable& table_;
  Device& device_;
  BaseWrite write_;
  int64_t device_bytes_;
  int64_t awaited_bytes_ = 0;  // Staging memory that the tensors declared since EndBatch will take.
  int64_t batch_bytes_ = 0;    // Likewise for the batch that EndBatch ended.
  Coverage coverage_;

  std::vector<Buffer> buffers_;
  char* free_ = nullptr;  // The unused end of the last buffer.
  int64_t free_bytes_ = 0;
  bool free_on_host_ = false;
  std::unordered_map<void*, View> new_values_;  // For each live address, where its new values are.
  std::vector<PlannedCopy> copies_;
  int64_t extension_bytes_ = 0;  // What Device::MakeRoom has reserved for them.
};

}  // namespace moiety
