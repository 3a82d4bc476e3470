// Rank 0's books on adapters: which version each name means, who uses it, and which device slot has it.
#pragma once

#include <atomic>
#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <unordered_map>
#include <vector>

#include "runtime/adapters/commands.h"
#include "runtime/engine/adapter_directory.h"
#include "runtime/engine/executor.h"
#include "runtime/options/options.h"

namespace moiety {

class AdapterStore;
class Engine;

struct AdapterListing {
  std::string name;
  int64_t version = 0;
  bool pinned = false;
  bool resident = false;
};

// For the step thread alone, but for NewId. It only keeps books, and Update carries its decisions to the ranks. After
// Commit, Copy or Unload the caller calls StepContext::AdapterChanged.
class AdapterRegistry final : public AdapterDirectory {
 public:
  // On rank 0 before Engine::Run: becomes the engine's directory, and loads --lora-modules as version 0.
  static StatusOr<std::unique_ptr<AdapterRegistry>> Attach(AdapterStore& store, Engine& engine);

  // `max_names` of 0 is no limit. `stages_of` is asked about every adopted id.
  AdapterRegistry(int slots, int max_names, std::function<LoraStages(uint64_t)> stages_of);

  // Any thread.
  uint64_t NewId() { return next_id_++; }
  // Takes over an id that every rank keeps, and starts to load it if a slot is idle. The caller holds a reference, and
  // must Release it, after a commit or in place of one.
  void Adopt(uint64_t id);
  // Whether a slot is being filled with it just now. A commit that waits for this keeps no request waiting.
  bool Loading(uint64_t id) const;

  std::optional<int64_t> VersionOf(const std::string& name) const;
  // What Commit could refuse: a malformed name, or a new one beyond --max-cpu-loras.
  Status CheckName(const std::string& name) const;
  Status Commit(const std::string& name, uint64_t id, int64_t version);
  // `to` must be a new name. It shares the weights, slot and version that `from` has now. Returns the version.
  StatusOr<int64_t> Copy(const std::string& from, const std::string& to);
  // Requests that hold it go on.
  Status Unload(const std::string& name);
  // A pinned name's current version stays in a slot. One slot always stays unpinned.
  Status Pin(const std::string& name, bool pinned);
  // By name.
  std::vector<AdapterListing> List() const;

  StatusOr<AdapterVersion> Acquire(const std::string& name) override;
  void Release(uint64_t id) override;
  StatusOr<SlotClaim> ClaimSlot(uint64_t id) override;
  void ReleaseSlot(uint64_t id) override;

  // The engine's hook; true while it should be called again soon.
  bool Update(Executor& executor, bool weights_asleep);
  // The engine's sleep guard.
  void BeforeSleep(Executor& executor, int level);

 private:
  struct Weights {
    LoraStages stages = LoraStages::kAll;
    int references = 0;  // Names, requests and pushes.
    int slot = -1;
    Status failure;  // Of its last load.
  };
  struct Name {
    uint64_t id = 0;
    int64_t version = 0;
    bool pinned = false;
  };
  struct Slot {
    uint64_t id = 0;  // 0 if empty.
    bool loading = false;
    int claims = 0;
    int grace = 0;  // Updates for which it is kept for the request that asked for it.
    int64_t last_used = 0;
  };

  Status LoadNamed(const std::vector<NamedAdapter>& named, Executor& executor);
  Status Unknown(const std::string& name) const;
  bool Pinned(uint64_t id) const;
  bool StartLoad(uint64_t id);
  bool AnyLoading() const;
  void Exchange(Executor& executor);
  void FinishLoad(Slot& slot, const std::string& error);

  int max_names_;
  std::function<LoraStages(uint64_t)> stages_of_;
  std::atomic<uint64_t> next_id_ = 1;
  std::unordered_map<uint64_t, Weights> weights_;
  std::map<std::string, Name> names_;
  std::vector<Slot> slots_;
  SlotOrders orders_;  // Not sent yet.
  int64_t clock_ = 0;
  bool asleep_ = false;
  bool lost_ = false;  // The slots have to be filled again on waking.
};

}  // namespace moiety
