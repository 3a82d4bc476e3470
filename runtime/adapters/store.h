// One rank's adapters: the host cache of every version, and the device slots that some of them are in.
#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <unordered_map>

#include "core/safetensors.h"
#include "lora/adapter.h"
#include "lora/layout.h"
#include "runtime/worker/worker.h"

namespace moiety {

class BaseReader;
class MatchCache;
class ModelTargets;
class SlotPool;
struct SlotPlan;

// Adds the command "adapter_bytes", whose reply is the bytes reserved for factors on each rank, in decimal.
// Destroy it before the worker.
class AdapterStore {
 public:
  // Collective, between Worker::Load and Worker::Start, with the same status on every rank. Reads --lora-modules as
  // the ids from 1 on, reserves the slots and binds the model's targets.
  static StatusOr<std::unique_ptr<AdapterStore>> Create(Worker& worker);
  AdapterStore(const AdapterStore&) = delete;
  AdapterStore& operator=(const AdapterStore&) = delete;
  ~AdapterStore();

  // Any thread. Refuses whatever can be from adapter_config.json's text and the tensors' names, types and shapes. The
  // adapter keeps the tensors in their order; the caller gives them their bytes and owners.
  StatusOr<std::shared_ptr<Adapter>> Match(const std::string& config, TensorSet manifest) const;
  // Any thread; it takes a while. The other checks, after which the bytes must not change. The ranks of a host share
  // the search for NaN, unless it is known to be `finite`, so all must succeed.
  Status CheckValues(Adapter& adapter, bool finite = false) const;
  // Main thread, collective, with the same status on every rank. Caches a checked adapter under an id from
  // AdapterRegistry::NewId. If it succeeds, rank 0 must call AdapterRegistry::Adopt.
  Status Keep(uint64_t id, std::shared_ptr<Adapter> adapter);

  // Main thread. While the base weights are not whole, CheckValues refuses an adapter with copies of them.
  void SetBaseWhole(bool whole);

  // Main thread, after ExpertTables::SetLayer. Queues every resident adapter's factors for the experts that are new to
  // this rank's slots.
  Status RefreshExperts(int moe_layer);

  const EngineOptions& options() const { return worker_.options(); }
  int slots() const;
  // Main thread.
  LoraStages StagesOf(uint64_t id) const;

 private:
  explicit AdapterStore(Worker& worker);

  StatusOr<std::shared_ptr<Adapter>> ReadNamed(const NamedAdapter& named);
  void AgreeOnCopies(Adapter& adapter);
  Status Start();
  void AddCommands();
  std::string ChangeSlots(const std::string& argument);

  Worker& worker_;
  int threads_;
  Sharding sharding_;
  std::unique_ptr<ModelTargets> model_;
  std::unique_ptr<BaseReader> base_;
  std::unique_ptr<MatchCache> matches_;
  std::unique_ptr<SlotPlan> plan_;
  std::unordered_map<uint64_t, std::shared_ptr<const Adapter>> cache_;
  std::unique_ptr<SlotPool> pool_;
  std::string last_warning_;  // A trainer would repeat it at every step.
};

}  // namespace moiety
