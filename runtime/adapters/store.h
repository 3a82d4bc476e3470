// One rank's adapters: every version that is kept in host memory, and the adapter slots on the device that hold some of
// them. The store handles the commands of commands.h; rank 0's AdapterRegistry makes all decisions.
#pragma once

#include <cstdint>
#include <memory>
#include <mutex>
#include <string>
#include <unordered_map>
#include <vector>

#include "core/safetensors.h"
#include "lora/adapter.h"
#include "lora/layout.h"
#include "runtime/adapters/registry.h"
#include "runtime/worker/worker.h"

namespace moiety {

class MatchCache;
class ModelTargets;
class SlotPool;
struct SlotPlan;

// Destroy it before the worker.
class AdapterStore {
 public:
  // Collective, with the same status on every rank; call it between Worker::Load and Worker::Start. Reads the adapters
  // of --lora-modules under the ids 1, 2 and so on, reserves the adapter slots, and binds the model's layers to them.
  static StatusOr<std::unique_ptr<AdapterStore>> Create(Worker& worker);
  AdapterStore(const AdapterStore&) = delete;
  AdapterStore& operator=(const AdapterStore&) = delete;
  ~AdapterStore();

  // A pushed adapter passes through these four in order. Any thread may call them.

  // Matches an adapter to the model from the text of adapter_config.json and its tensors' names, types and shapes. The
  // adapter keeps the tensors in their order, and the caller gives them their bytes and owners later.
  StatusOr<std::shared_ptr<Adapter>> Match(const std::string& config, TensorSet manifest) const;
  // Refuses NaN and infinity. The ranks of a host divide the bytes among them, so all ranks must succeed.
  Status CheckFinite(const Adapter& adapter) const;
  // See CompareWithBase in base_copies.h.
  StatusOr<std::vector<uint8_t>> CompareCopies(const Adapter& adapter) const;
  // Keeps the adapter under an id from AdapterRegistry::NewId. `copies_differ` is from DiffersOnAnyRank. Rank 0 must
  // then either call AdapterRegistry::Adopt or run kForgetAdapter.
  Status Keep(uint64_t id, std::shared_ptr<Adapter> adapter, const std::vector<uint8_t>& copies_differ);

  // Any thread. The version must be kept.
  AdapterSummary SummaryOf(uint64_t id) const;

  // Main thread, after ExpertTables::SetLayer. Queues the copies that give every filled adapter slot its factors for
  // the experts that have just moved to this rank.
  Status RefreshExperts(int moe_layer);

  const EngineOptions& options() const { return worker_.options(); }
  int slots() const;
  // The highest LoRA rank that an adapter slot has room for on any weight.
  int max_lora_rank() const;
  // From the flags, or by default from the memory of the job's smallest host.
  HostAdapterLimits host_limits() const { return host_limits_; }

 private:
  explicit AdapterStore(Worker& worker);

  Status Start();
  StatusOr<std::shared_ptr<Adapter>> ReadNamed(const NamedAdapter& named);
  void AddCommands();
  std::shared_ptr<const Adapter> Find(uint64_t id) const;
  void Forget(uint64_t id);

  Worker& worker_;
  int threads_;
  Sharding sharding_;
  HostAdapterLimits host_limits_;
  std::unique_ptr<ModelTargets> model_;
  std::unique_ptr<MatchCache> matches_;
  std::unique_ptr<SlotPlan> plan_;
  std::unique_ptr<SlotPool> pool_;

  mutable std::mutex mutex_;  // Guards the rest.
  std::unordered_map<uint64_t, std::shared_ptr<const Adapter>> kept_;
  std::string last_warning_;  // Not logged again, since a trainer would repeat it at every step.
};

// The host memory that an adapter of this many bytes and tensors takes, names and shapes included.
int64_t AdapterHostBytes(int64_t tensor_bytes, int64_t tensors);

}  // namespace moiety
