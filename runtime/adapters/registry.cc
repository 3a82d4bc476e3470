#include "runtime/adapters/registry.h"

#include <algorithm>

#include "core/text.h"
#include "runtime/adapters/store.h"
#include "runtime/engine/engine.h"

namespace moiety {
namespace {

// An adapter slot that has just been filled is not evicted before the next plan, in which its request can claim it.
constexpr int kReservedUpdates = 2;

}  // namespace

StatusOr<std::unique_ptr<AdapterRegistry>> AdapterRegistry::Attach(AdapterStore& store, Engine& engine) {
  auto registry = std::make_unique<AdapterRegistry>(engine.executor(), store.slots(), store.host_limits());
  AdapterRegistry* self = registry.get();
  for (const NamedAdapter& adapter : store.options().lora_modules) {
    const uint64_t id = self->NewId();
    self->Adopt(id, store.SummaryOf(id));
    self->SetName(adapter.name, id, 0);
    self->Release(id);
  }
  self->FinishAllLoads();
  for (const auto& [id, version] : self->versions_) RETURN_IF_ERROR(version.load_failure);

  engine.SetAdapters(*self);
  engine.AddHook([self](StepContext& context) { return self->Update(context.weights().asleep()); });
  engine.AddSleepHook([self](SleepLevel level) { self->PrepareSleep(level); });
  return registry;
}

AdapterRegistry::AdapterRegistry(Executor& executor, int slots, HostAdapterLimits limits)
    : executor_(executor), names_(limits), slots_(slots), fills_(slots) {}

void AdapterRegistry::Adopt(uint64_t id, const AdapterSummary& summary) {
  versions_.emplace(id, Version{.summary = summary, .references = 1});
  ChooseSlot(id);
}

bool AdapterRegistry::Loading(uint64_t id) const {
  const int slot = versions_.at(id).slot;
  return slot >= 0 && slots_[slot].loading;
}

void AdapterRegistry::SetName(const std::string& name, uint64_t id, int64_t version) {
  Version& named = versions_.at(id);
  ++named.references;
  if (const uint64_t previous = names_.Set(name, {id, version, named.summary.host_bytes}); previous != 0) {
    Release(previous);
  }
}

Status AdapterRegistry::Commit(const std::string& name, uint64_t id, int64_t version) {
  RETURN_IF_ERROR(names_.CheckPush(name, versions_.at(id).summary.host_bytes));
  SetName(name, id, version);
  return OkStatus();
}

StatusOr<int64_t> AdapterRegistry::Copy(const std::string& from, const std::string& to) {
  const std::optional<NamedVersion> source = names_.Find(from);
  if (!source) return AdapterNames::NotFound(from);
  RETURN_IF_ERROR(names_.CheckCopy(to, *source));
  SetName(to, source->id, source->version);
  return source->version;
}

Status AdapterRegistry::Unload(const std::string& name) {
  const uint64_t id = names_.Erase(name);
  if (id == 0) return AdapterNames::NotFound(name);
  pinned_names_.erase(name);
  Release(id);
  return OkStatus();
}

Status AdapterRegistry::Pin(const std::string& name, bool pinned) {
  if (!names_.Find(name)) return AdapterNames::NotFound(name);
  if (!pinned) {
    pinned_names_.erase(name);
    return OkStatus();
  }
  if (!pinned_names_.contains(name) && pinned_names_.size() + 1 >= slots_.size()) {
    return absl::FailedPreconditionError(
        absl::StrCat("pinning ", Quoted(name), " would leave none of the ", slots_.size(),
                     " adapter slots for other adapters and new versions; unpin one, or raise --max-loras"));
  }
  pinned_names_.insert(name);
  return OkStatus();
}

std::vector<AdapterListing> AdapterRegistry::List() const {
  std::vector<AdapterListing> listings;
  for (const auto& [name, named] : names_.List()) {
    const bool resident = versions_.at(named.id).slot >= 0 && !Loading(named.id);
    listings.push_back({name, named.version, pinned_names_.contains(name), resident});
  }
  return listings;
}

StatusOr<AdapterVersion> AdapterRegistry::Acquire(const std::string& name) {
  const std::optional<NamedVersion> named = names_.Find(name);
  if (!named) return AdapterNames::NotFound(name);
  Version& version = versions_.at(named->id);
  ++version.references;
  return AdapterVersion{named->id, named->version, version.summary.stages};
}

void AdapterRegistry::Release(uint64_t id) {
  Version& version = versions_.at(id);
  if (--version.references > 0) return;
  if (version.slot >= 0) {
    std::erase_if(loads_to_begin_, [id](const SlotLoad& load) { return load.id == id; });
    slots_[version.slot] = {.loading = fills_[version.slot].valid()};  // A load that has begun runs to its end.
  }
  versions_.erase(id);
  executor_.Start(kForgetAdapter, id);
}

StatusOr<SlotClaim> AdapterRegistry::ClaimSlot(uint64_t id) {
  Version& version = versions_.at(id);
  // The failure is reported once, and the next request tries the load again.
  if (!version.load_failure.ok()) return std::exchange(version.load_failure, OkStatus());
  if (version.slot < 0 && !ChooseSlot(id)) return SlotClaim{SlotClaim::State::kNoFreeSlot};
  Slot& slot = slots_[version.slot];
  if (slot.loading) {
    slot.reserved_updates = kReservedUpdates;
    return SlotClaim{SlotClaim::State::kLoading};
  }
  slot.reserved_updates = 0;
  ++slot.claims;
  return SlotClaim{SlotClaim::State::kReady, version.slot};
}

void AdapterRegistry::ReleaseSlot(uint64_t id) {
  Slot& slot = slots_[versions_.at(id).slot];
  --slot.claims;
  slot.last_used = ++clock_;
}

bool AdapterRegistry::Pinned(uint64_t id) const {
  return std::ranges::any_of(pinned_names_, [&](const std::string& name) {
    const std::optional<NamedVersion> named = names_.Find(name);
    return named && named->id == id;
  });
}

// Gives the version the least recently used idle adapter slot, if there is one. An empty one has `last_used` 0.
bool AdapterRegistry::ChooseSlot(uint64_t id) {
  if (asleep_) return false;
  Slot* best = nullptr;
  for (Slot& slot : slots_) {
    if (slot.loading || slot.claims > 0 || slot.reserved_updates > 0) continue;
    if ((best == nullptr || slot.last_used < best->last_used) && !Pinned(slot.id)) best = &slot;
  }
  if (best == nullptr) return false;
  if (best->id != 0) versions_.at(best->id).slot = -1;
  *best = {.id = id, .loading = true, .last_used = ++clock_};
  const auto index = static_cast<int>(best - slots_.data());
  versions_.at(id).slot = index;
  loads_to_begin_.push_back({id, index});
  return true;
}

bool AdapterRegistry::Update(bool weights_asleep) {
  if (asleep_ && !weights_asleep) {
    asleep_ = false;
    const Status refilled = std::exchange(slots_discarded_, false) ? executor_.Call(kRefillSlots) : OkStatus();
    MOIETY_CHECK(refilled.ok(), "the adapter slots could not be filled after sleep: ", refilled.message());
  }
  bool reservation_running_out = false;
  for (int index = 0; index < std::ssize(slots_); ++index) {
    Slot& slot = slots_[index];
    if (!slot.loading && slot.reserved_updates > 0) --slot.reserved_updates;
    if (IsReady(fills_[index])) EndLoad(index);
    reservation_running_out |= !slot.loading && slot.reserved_updates > 0;
  }
  for (const std::string& name : pinned_names_) {
    const std::optional<NamedVersion> named = names_.Find(name);
    MOIETY_CHECK(named.has_value(), "a pinned adapter has no name");
    const Version& version = versions_.at(named->id);
    if (version.slot < 0 && version.load_failure.ok()) ChooseSlot(named->id);
  }
  BeginLoads();
  return reservation_running_out;
}

void AdapterRegistry::PrepareSleep(SleepLevel level) {
  FinishAllLoads();
  asleep_ = true;
  slots_discarded_ |= level == SleepLevel::kDiscardWeights;
}

void AdapterRegistry::BeginLoads() {
  if (loads_to_begin_.empty()) return;
  const std::vector<SlotLoad> loads = std::exchange(loads_to_begin_, {});
  const Status begun = executor_.Call(kBeginSlotLoads, loads);
  MOIETY_CHECK(begun.ok(), begun.message());
  for (const SlotLoad& load : loads) fills_[load.slot] = executor_.Start(kFillSlot, load.slot);
}

void AdapterRegistry::EndLoad(int index) {
  Status status = fills_[index].get();
  status.Update(executor_.Call(kEndSlotLoad, {index, status.ok()}));
  Slot& slot = slots_[index];
  slot.loading = false;
  if (status.ok() || slot.id == 0) return;
  Version& version = versions_.at(slot.id);
  version.load_failure =
      absl::InternalError(absl::StrCat("the adapter could not be copied to the device: ", status.message()));
  version.slot = -1;
  slot = {};
}

void AdapterRegistry::FinishAllLoads() {
  BeginLoads();
  for (int index = 0; index < std::ssize(slots_); ++index) {
    if (fills_[index].valid()) EndLoad(index);
  }
}

}  // namespace moiety
