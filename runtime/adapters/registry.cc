#include "runtime/adapters/registry.h"

#include <algorithm>
#include <chrono>
#include <thread>

#include "core/text.h"
#include "core/wire.h"
#include "lora/folder.h"
#include "runtime/adapters/store.h"
#include "runtime/engine/engine.h"

namespace moiety {
namespace {

// A slot that has just been filled outlives the plan that follows, in which its request can claim it.
constexpr int kGraceUpdates = 2;
constexpr std::chrono::milliseconds kStartPoll(1);

// These commands have no errors of their own, and a rank that fails ends the job.
std::vector<std::string> Call(Executor& executor, const char* command, const std::string& argument) {
  StatusOr<std::vector<std::string>> replies = executor.Call(command, argument);
  MOIETY_CHECK(replies.ok(), command, ": ", replies.status().message());
  return *std::move(replies);
}

}  // namespace

StatusOr<std::unique_ptr<AdapterRegistry>> AdapterRegistry::Attach(AdapterStore& store, Engine& engine) {
  auto registry = std::make_unique<AdapterRegistry>(store.slots(), store.options().max_cpu_loras,
                                                    [&store](uint64_t id) { return store.StagesOf(id); });
  AdapterRegistry* self = registry.get();
  RETURN_IF_ERROR(self->LoadNamed(store.options().lora_modules, engine.context().executor()));
  engine.SetAdapters(*self);
  engine.AddHook([self](StepContext& context) { return self->Update(context.executor(), context.weights_asleep()); });
  engine.AddSleepGuard([self](StepContext& context, int level) {
    self->BeforeSleep(context.executor(), level);
    return OkStatus();
  });
  return registry;
}

AdapterRegistry::AdapterRegistry(int slots, int max_names, std::function<LoraStages(uint64_t)> stages_of)
    : max_names_(max_names), stages_of_(std::move(stages_of)), slots_(slots) {}

Status AdapterRegistry::LoadNamed(const std::vector<NamedAdapter>& named, Executor& executor) {
  for (const NamedAdapter& adapter : named) {
    const uint64_t id = NewId();
    Adopt(id);
    RETURN_IF_ERROR(Commit(adapter.name, id, 0));
    Release(id);
  }
  while (Update(executor, false)) std::this_thread::sleep_for(kStartPoll);
  for (const auto& [id, weights] : weights_) RETURN_IF_ERROR(weights.failure);
  return OkStatus();
}

void AdapterRegistry::Adopt(uint64_t id) {
  weights_.emplace(id, Weights{.stages = stages_of_(id), .references = 1});
  StartLoad(id);
}

bool AdapterRegistry::Loading(uint64_t id) const {
  const int slot = weights_.at(id).slot;
  return slot >= 0 && slots_[slot].loading;
}

std::optional<int64_t> AdapterRegistry::VersionOf(const std::string& name) const {
  const auto found = names_.find(name);
  return found == names_.end() ? std::nullopt : std::optional(found->second.version);
}

Status AdapterRegistry::CheckName(const std::string& name) const {
  RETURN_IF_ERROR(CheckAdapterName(name));
  if (max_names_ == 0 || names_.contains(name) || std::ssize(names_) < max_names_) return OkStatus();
  return absl::ResourceExhaustedError(absl::StrCat("the host cache has its ", max_names_, " adapters, so there is no ",
                                                   "room for ", Quoted(name),
                                                   "; unload one, or raise --max-cpu-loras"));
}

Status AdapterRegistry::Commit(const std::string& name, uint64_t id, int64_t version) {
  RETURN_IF_ERROR(CheckName(name));
  ++weights_.at(id).references;
  Name& entry = names_[name];
  const uint64_t previous = std::exchange(entry.id, id);
  entry.version = version;
  if (previous != 0) Release(previous);
  return OkStatus();
}

StatusOr<int64_t> AdapterRegistry::Copy(const std::string& from, const std::string& to) {
  const auto found = names_.find(from);
  if (found == names_.end()) return Unknown(from);
  if (names_.contains(to)) {
    return absl::AlreadyExistsError(absl::StrCat("there is an adapter ", Quoted(to), " already; unload it first"));
  }
  RETURN_IF_ERROR(Commit(to, found->second.id, found->second.version));
  return found->second.version;
}

Status AdapterRegistry::Unload(const std::string& name) {
  const auto found = names_.find(name);
  if (found == names_.end()) return Unknown(name);
  Release(found->second.id);
  names_.erase(found);
  return OkStatus();
}

Status AdapterRegistry::Pin(const std::string& name, bool pinned) {
  const auto found = names_.find(name);
  if (found == names_.end()) return Unknown(name);
  const auto pins = std::ranges::count_if(names_, [](const auto& entry) { return entry.second.pinned; });
  if (pinned && !found->second.pinned && pins + 1 >= std::ssize(slots_)) {
    return absl::FailedPreconditionError(absl::StrCat("pinning ", Quoted(name), " would leave none of the ",
                                                      slots_.size(), " slots for other adapters and new versions; ",
                                                      "unpin one, or raise --max-loras"));
  }
  found->second.pinned = pinned;
  return OkStatus();
}

std::vector<AdapterListing> AdapterRegistry::List() const {
  std::vector<AdapterListing> listings;
  listings.reserve(names_.size());
  for (const auto& [name, entry] : names_) {
    listings.push_back({name, entry.version, entry.pinned, weights_.at(entry.id).slot >= 0 && !Loading(entry.id)});
  }
  return listings;
}

Status AdapterRegistry::Unknown(const std::string& name) const {
  std::vector<std::string> known;
  known.reserve(names_.size());
  for (const auto& entry : names_) known.push_back(entry.first);
  std::string advice = DidYouMean(name, known);
  if (advice.empty()) advice = "; name it in --lora-modules, or push it";
  return absl::NotFoundError(absl::StrCat("there is no adapter ", Quoted(name), advice));
}

StatusOr<AdapterVersion> AdapterRegistry::Acquire(const std::string& name) {
  const auto found = names_.find(name);
  if (found == names_.end()) return Unknown(name);
  Weights& weights = weights_.at(found->second.id);
  ++weights.references;
  return AdapterVersion{found->second.id, found->second.version, weights.stages};
}

void AdapterRegistry::Release(uint64_t id) {
  Weights& weights = weights_.at(id);
  if (--weights.references > 0) return;
  if (weights.slot >= 0) {
    Slot& slot = slots_[weights.slot];
    const bool unsent = std::erase_if(orders_.loads, [id](const SlotLoad& load) { return load.id == id; }) > 0;
    slot = {.loading = slot.loading && !unsent};
  }
  orders_.drops.push_back(id);
  weights_.erase(id);
}

StatusOr<SlotClaim> AdapterRegistry::ClaimSlot(uint64_t id) {
  Weights& weights = weights_.at(id);
  if (!weights.failure.ok()) return std::exchange(weights.failure, OkStatus());  // The next request tries again.
  if (weights.slot < 0 && !StartLoad(id)) return SlotClaim{SlotClaim::State::kNoFreeSlot};
  Slot& slot = slots_[weights.slot];
  if (slot.loading) {
    slot.grace = kGraceUpdates;
    return SlotClaim{SlotClaim::State::kLoading};
  }
  slot.grace = 0;
  ++slot.claims;
  return SlotClaim{SlotClaim::State::kReady, weights.slot};
}

void AdapterRegistry::ReleaseSlot(uint64_t id) {
  Slot& slot = slots_[weights_.at(id).slot];
  --slot.claims;
  slot.last_used = ++clock_;
}

bool AdapterRegistry::Pinned(uint64_t id) const {
  return std::ranges::any_of(names_, [id](const auto& entry) { return entry.second.pinned && entry.second.id == id; });
}

// An empty slot has never been used, so it goes first.
bool AdapterRegistry::StartLoad(uint64_t id) {
  if (asleep_) return false;
  Slot* best = nullptr;
  for (Slot& slot : slots_) {
    if (slot.loading || slot.claims > 0 || slot.grace > 0) continue;
    if ((best == nullptr || slot.last_used < best->last_used) && !Pinned(slot.id)) best = &slot;
  }
  if (best == nullptr) return false;
  if (best->id != 0) weights_.at(best->id).slot = -1;
  *best = {.id = id, .loading = true, .last_used = ++clock_};
  weights_.at(id).slot = static_cast<int>(best - slots_.data());
  orders_.loads.push_back({id, best - slots_.data()});
  return true;
}

bool AdapterRegistry::AnyLoading() const { return std::ranges::any_of(slots_, &Slot::loading); }

bool AdapterRegistry::Update(Executor& executor, bool weights_asleep) {
  if (asleep_ && !weights_asleep) {
    Call(executor, kAdapterWakeCommand, wire::Encode(std::exchange(lost_, false)));
    asleep_ = false;
  }
  bool graced = false;
  for (Slot& slot : slots_) {
    if (!slot.loading && slot.grace > 0) --slot.grace;
    graced |= slot.grace > 0;
  }
  for (const auto& [name, entry] : names_) {
    if (entry.pinned && weights_.at(entry.id).slot < 0 && weights_.at(entry.id).failure.ok()) StartLoad(entry.id);
  }
  Exchange(executor);
  return graced || AnyLoading();
}

void AdapterRegistry::BeforeSleep(Executor& executor, int level) {
  Exchange(executor);
  Call(executor, kAdapterSleepCommand, wire::Encode(level > 1));
  Exchange(executor);
  asleep_ = true;
  lost_ |= level > 1;
}

void AdapterRegistry::Exchange(Executor& executor) {
  if (orders_.empty() && !AnyLoading()) return;
  std::vector<SlotReport> combined(slots_.size());
  for (const std::string& reply : Call(executor, kAdapterSlotsCommand, wire::Encode(std::exchange(orders_, {})))) {
    const auto reports = wire::Decode<std::vector<SlotReport>>(reply);
    for (size_t i = 0; i < combined.size(); ++i) {
      combined[i].loading |= reports[i].loading;
      if (combined[i].error.empty()) combined[i].error = reports[i].error;
    }
  }
  for (size_t i = 0; i < combined.size(); ++i) {
    if (slots_[i].loading && !combined[i].loading) FinishLoad(slots_[i], combined[i].error);
  }
}

void AdapterRegistry::FinishLoad(Slot& slot, const std::string& error) {
  slot.loading = false;
  if (error.empty() || slot.id == 0) return;
  Weights& weights = weights_.at(slot.id);
  weights.failure = absl::InternalError("the adapter could not be copied to the device: " + error);
  weights.slot = -1;
  slot = {};
}

}  // namespace moiety
