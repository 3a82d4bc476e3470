#include "runtime/adapters/store.h"

#include <algorithm>

#include "core/log.h"
#include "core/parallel_for.h"
#include "core/text.h"
#include "core/wire.h"
#include "lora/folder.h"
#include "lora/match.h"
#include "runtime/adapters/base_reader.h"
#include "runtime/adapters/commands.h"
#include "runtime/adapters/match_cache.h"
#include "runtime/adapters/settings.h"
#include "runtime/adapters/slot_pool.h"
#include "runtime/adapters/snapshot.h"

namespace moiety {
namespace {

constexpr int kMostThreads = 16;
constexpr int kServingCores = 2;  // For the steps and their results, while a slot is filled.

// Freeing the names and shapes of an expert adapter takes a step's time. Its bytes go at once, so that the next push
// can be staged in them.
std::shared_ptr<const Adapter> FreedAside(std::shared_ptr<Adapter> adapter) {
  const Adapter* const pointer = adapter.get();
  return {pointer, [owned = std::move(adapter)](const Adapter*) mutable {
            owned->source.owners.clear();
            RunDetached([last = std::move(owned)] {});
          }};
}

}  // namespace

AdapterStore::AdapterStore(Worker& worker)
    : worker_(worker),
      threads_(std::clamp(CoresFor(worker.world().host_size()) - kServingCores, 1, kMostThreads)),
      sharding_(ShardingOf(worker.options(), worker.parameters(), worker.weight_dtype())),
      model_(std::make_unique<ModelTargets>(TargetsOf(worker.parameters()))),
      base_(std::make_unique<BaseReader>(worker.parameters(), worker.backend().device())),
      matches_(std::make_unique<MatchCache>()) {}

AdapterStore::~AdapterStore() = default;

StatusOr<std::unique_ptr<AdapterStore>> AdapterStore::Create(Worker& worker) {
  std::unique_ptr<AdapterStore> store(new AdapterStore(worker));
  RETURN_IF_ERROR(store->Start());
  store->AddCommands();
  return store;
}

Status AdapterStore::Start() {
  World& world = worker_.world();
  RETURN_IF_ERROR(CheckNamedAdapters(options()));
  std::vector<const Adapter*> named;
  for (const NamedAdapter& source : options().lora_modules) {
    StatusOr<std::shared_ptr<Adapter>> adapter = ReadNamed(source);
    if (!adapter.ok()) return AboutAdapter(adapter.status(), source.name);
    for (const std::string& warning : (*adapter)->warnings) LogWarning("adapter ", Quoted(source.name), ": ", warning);
    named.push_back(adapter->get());
    cache_.emplace(named.size(), *std::move(adapter));
  }

  // Comfortable slots leave the larger half to the steps and the KV cache.
  const int64_t spare = worker_.SpareBytes();
  const FitsMemory fits = [&](int64_t bytes, bool comfortably) {
    return world.Agree(bytes <= (comfortably ? spare / 2 : spare) ? OkStatus() : Invalid("too large")).ok();
  };
  StatusOr<SlotPlan> plan = PlanSlots(SlotFlagsOf(options()), named, *model_, sharding_, fits);
  RETURN_IF_ERROR(world.Agree(plan.status()));
  plan_ = std::make_unique<SlotPlan>(*std::move(plan));
  for (size_t i = 0; i < named.size(); ++i) {
    const Status room = CheckRoom(*plan_, *named[i], *model_, sharding_);
    RETURN_IF_ERROR(world.Agree(AboutAdapter(room, options().lora_modules[i].name)));
  }

  ParameterTable& table = worker_.parameters();
  StatusOr<std::unique_ptr<SlotPool>> pool = SlotPool::Create(*plan_, table.lora_targets(), table.placement(),
                                                              sharding_, worker_.backend().device(), threads_);
  RETURN_IF_ERROR(world.Agree(pool.status()));
  pool_ = *std::move(pool);
  if (options().serving || !named.empty()) LogInfo("Adapters: ", plan_->summary);
  return OkStatus();
}

StatusOr<std::shared_ptr<Adapter>> AdapterStore::ReadNamed(const NamedAdapter& named) {
  World& world = worker_.world();
  StatusOr<AdapterFiles> files = OpenAdapterFolder(named.folder);
  RETURN_IF_ERROR(world.Agree(files.status()));
  ASSIGN_OR_RETURN(TensorSet tensors, Snapshot(std::move(files->tensors), world));
  StatusOr<std::shared_ptr<Adapter>> adapter = MatchAdapter(files->config, std::move(tensors), *model_);
  RETURN_IF_ERROR(world.Agree(adapter.ok() ? CheckValues(**adapter) : adapter.status()));
  AgreeOnCopies(**adapter);
  return adapter;
}

Status AdapterStore::CheckValues(Adapter& adapter, bool finite) const {
  const World& world = worker_.world();
  if (!finite) RETURN_IF_ERROR(CheckFinite(adapter, world.host_rank(), world.host_size(), threads_));
  return base_->Compare(adapter.copies);
}

// A copy that differs anywhere replaces the weight everywhere, or a later base push would reach only part of it.
void AdapterStore::AgreeOnCopies(Adapter& adapter) {
  std::string mine;
  for (const BaseCopy& copy : adapter.copies) mine += copy.differs ? '1' : '0';
  for (const std::string& theirs : worker_.world().AllGather(mine)) {
    for (size_t i = 0; i < std::min(theirs.size(), mine.size()); ++i) adapter.copies[i].differs |= theirs[i] == '1';
  }
  ApplyCopies(adapter);
}

StatusOr<std::shared_ptr<Adapter>> AdapterStore::Match(const std::string& config, TensorSet manifest) const {
  if (std::shared_ptr<Adapter> known = matches_->Find(config, manifest)) return known;
  ASSIGN_OR_RETURN(std::shared_ptr<Adapter> adapter, MatchAdapter(config, std::move(manifest), *model_));
  RETURN_IF_ERROR(CheckRoom(*plan_, *adapter, *model_, sharding_));
  matches_->Remember(config, *adapter);
  return adapter;
}

Status AdapterStore::Keep(uint64_t id, std::shared_ptr<Adapter> adapter) {
  AgreeOnCopies(*adapter);
  if (std::ranges::any_of(adapter->copies, &BaseCopy::differs)) {
    RETURN_IF_ERROR(worker_.world().Agree(CheckRoom(*plan_, *adapter, *model_, sharding_)));
  }
  for (const std::string& warning : adapter->warnings) {
    if (warning != last_warning_) LogWarning("a pushed adapter: ", warning);
    last_warning_ = warning;
  }
  cache_.emplace(id, FreedAside(std::move(adapter)));
  return OkStatus();
}

void AdapterStore::SetBaseWhole(bool whole) { base_->SetWhole(whole); }

Status AdapterStore::RefreshExperts(int moe_layer) { return pool_->RefreshExperts(moe_layer); }

int AdapterStore::slots() const { return plan_->slots; }

LoraStages AdapterStore::StagesOf(uint64_t id) const { return moiety::StagesOf(*cache_.at(id), *model_); }

void AdapterStore::AddCommands() {
  worker_.AddCommand(kAdapterSlotsCommand, [this](const std::string& argument) { return ChangeSlots(argument); });
  worker_.AddCommand(kAdapterBytesCommand, [this](const std::string&) { return std::to_string(plan_->bytes()); });
  worker_.AddCommand(kAdapterSleepCommand, [this](const std::string& discarded) {
    pool_->Wait();
    base_->SetAsleep(true);
    if (wire::Decode<bool>(discarded)) base_->SetWhole(false);
    return std::string();
  });
  worker_.AddCommand(kAdapterWakeCommand, [this](const std::string& lost) -> StatusOr<std::string> {
    base_->SetAsleep(false);
    if (wire::Decode<bool>(lost)) RETURN_IF_ERROR(pool_->Refill());
    return std::string();
  });
}

std::string AdapterStore::ChangeSlots(const std::string& argument) {
  const auto orders = wire::Decode<SlotOrders>(argument);
  for (const SlotLoad& load : orders.loads) pool_->Load(static_cast<int>(load.slot), cache_.at(load.id));
  for (const uint64_t id : orders.drops) {
    pool_->Forget(*cache_.at(id));
    cache_.erase(id);
  }
  std::vector<SlotReport> reports;
  for (int slot = 0; slot < slots(); ++slot) {
    const StatusOr<bool> loading = pool_->Poll(slot);
    reports.push_back({loading.ok() && *loading, std::string(loading.status().message())});
  }
  return wire::Encode(reports);
}

}  // namespace moiety
