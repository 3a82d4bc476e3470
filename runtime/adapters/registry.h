// Rank 0's record of adapters: which version each name stands for, who uses it, and which adapter slot holds it.
#pragma once

#include <atomic>
#include <cstdint>
#include <future>
#include <memory>
#include <set>
#include <string>
#include <unordered_map>
#include <vector>

#include "runtime/adapters/commands.h"
#include "runtime/adapters/names.h"
#include "runtime/engine/adapter_directory.h"
#include "runtime/engine/executor.h"
#include "runtime/engine/sleep_commands.h"

namespace moiety {

class AdapterStore;
class Engine;

// What the registry needs to know of an adapter version that the ranks keep.
struct AdapterSummary {
  LoraStages stages = LoraStages::kAll;
  int64_t host_bytes = 0;
};

struct AdapterListing {
  std::string name;
  int64_t version = 0;
  bool pinned = false;
  bool resident = false;  // It is in an adapter slot.
};

// For the step thread, except where a method says otherwise. After Commit, Copy or Unload, the caller must call
// StepContext::AdapterChanged.
class AdapterRegistry final : public AdapterDirectory {
 public:
  // Call it on rank 0 before Engine::Run. It becomes the engine's adapter directory, and loads the adapters of
  // --lora-modules as version 0.
  static StatusOr<std::unique_ptr<AdapterRegistry>> Attach(AdapterStore& store, Engine& engine);

  AdapterRegistry(Executor& executor, int slots, HostAdapterLimits limits);

  // Any thread may call these three.
  uint64_t NewId() { return next_id_++; }
  const AdapterNames& names() const { return names_; }
  Status CheckLoaded(const std::string& name) const override { return names_.CheckKnown(name); }

  // Takes charge of a version that every rank keeps under `id`, and starts to load it if an adapter slot is idle. The
  // caller gets a reference, which it must Release whether or not it commits.
  void Adopt(uint64_t id, const AdapterSummary& summary);
  // Whether an adapter slot is being filled with this version. A commit that waits for that keeps no request waiting.
  bool Loading(uint64_t id) const;
  // Makes `name` stand for an adopted version. Refuses what AdapterNames::CheckPush does.
  Status Commit(const std::string& name, uint64_t id, int64_t version);

  // Gives the current version of `from` the new name `to` as well. Returns its version number.
  StatusOr<int64_t> Copy(const std::string& from, const std::string& to);
  // Requests that already use the adapter go on.
  Status Unload(const std::string& name);
  // A pinned name's current version stays in an adapter slot. One adapter slot always stays unpinned.
  Status Pin(const std::string& name, bool pinned);
  // Sorted by name.
  std::vector<AdapterListing> List() const;

  StatusOr<AdapterVersion> Acquire(const std::string& name) override;
  void Release(uint64_t id) override;
  StatusOr<SlotClaim> ClaimSlot(uint64_t id) override;
  void ReleaseSlot(uint64_t id) override;

  // The engine's hook: ends the loads that have completed, and begins those that were decided since the last call.
  // Returns true if it should be called again at once.
  bool Update(bool weights_asleep);
  // The engine's sleep hook: waits until nothing writes to an adapter slot.
  void PrepareSleep(SleepLevel level);

 private:
  struct Version {
    AdapterSummary summary;
    int references = 0;  // From names, requests and pushes.
    int slot = -1;
    Status load_failure;
  };
  struct Slot {
    uint64_t id = 0;  // 0 if empty.
    bool loading = false;
    int claims = 0;
    int reserved_updates = 0;  // For this many more updates it is kept for the request that asked for the load.
    int64_t last_used = 0;
  };

  void SetName(const std::string& name, uint64_t id, int64_t version);
  bool Pinned(uint64_t id) const;
  bool ChooseSlot(uint64_t id);
  void BeginLoads();
  void EndLoad(int index);
  void FinishAllLoads();

  Executor& executor_;
  std::atomic<uint64_t> next_id_ = 1;
  AdapterNames names_;
  std::set<std::string> pinned_names_;
  std::unordered_map<uint64_t, Version> versions_;
  std::vector<Slot> slots_;
  std::vector<SlotLoad> loads_to_begin_;
  std::vector<std::future<Status>> fills_;  // For each adapter slot; valid from BeginLoads until EndLoad.
  int64_t clock_ = 0;                       // Counts uses of adapter slots, for `last_used`.
  bool asleep_ = false;
  bool slots_discarded_ = false;  // They must be filled again on waking.
};

}  // namespace moiety
