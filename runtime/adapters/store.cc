#include "runtime/adapters/store.h"

#include <algorithm>

#include "core/host_memory.h"
#include "core/log.h"
#include "core/parallel_for.h"
#include "core/text.h"
#include "core/wire.h"
#include "lora/folder.h"
#include "lora/match.h"
#include "runtime/adapters/base_copies.h"
#include "runtime/adapters/commands.h"
#include "runtime/adapters/match_cache.h"
#include "runtime/adapters/settings.h"
#include "runtime/adapters/slot_pool.h"
#include "runtime/adapters/snapshot.h"

namespace moiety {
namespace {

constexpr int kMostThreads = 16;
constexpr int kServingCores = 2;  // Left to the steps and their results while an adapter slot is filled.
// A tensor's name and shape, and the matrices that point into it.
constexpr int64_t kOverheadPerTensor = 512;
// Adapters may take a quarter of a host's memory by default, since a trainer often shares the host.
constexpr int kDefaultHostShare = 4;

// Freeing the names and shapes of an adapter for all experts takes as long as a step, so another thread does it. The
// adapter's bytes are released at once, so that the next push can reuse their memory.
std::shared_ptr<const Adapter> FreedInBackground(std::shared_ptr<Adapter> adapter) {
  const Adapter* const pointer = adapter.get();
  return {pointer, [owned = std::move(adapter)](const Adapter*) mutable {
            owned->source.owners.clear();
            RunDetached([last = std::move(owned)] {});
          }};
}

void SetReplacements(Adapter& adapter, const std::vector<uint8_t>& copies_differ) {
  for (size_t i = 0; i < adapter.copies.size(); ++i) adapter.copies[i].differs = copies_differ.at(i) != 0;
  ApplyCopies(adapter);
}

// Collective.
HostAdapterLimits ChooseHostLimits(const EngineOptions& options, World& world) {
  int64_t smallest_host = HostMemory().total_bytes;
  for (const std::string& theirs : world.AllGather(wire::Encode(smallest_host))) {
    smallest_host = std::min(smallest_host, wire::Decode<int64_t>(theirs));
  }
  const int64_t bytes = options.max_cpu_lora_bytes > 0 ? options.max_cpu_lora_bytes : smallest_host / kDefaultHostShare;
  return {options.max_cpu_loras, bytes};
}

}  // namespace

int64_t AdapterHostBytes(int64_t tensor_bytes, int64_t tensors) { return tensor_bytes + tensors * kOverheadPerTensor; }

AdapterStore::AdapterStore(Worker& worker)
    : worker_(worker),
      threads_(std::clamp(CoresFor(worker.world().host_size()) - kServingCores, 1, kMostThreads)),
      sharding_(ShardingOf(worker.options(), worker.parameters(), worker.weight_dtype())),
      model_(std::make_unique<ModelTargets>(TargetsOf(worker.parameters()))),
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
  host_limits_ = ChooseHostLimits(options(), world);
  std::vector<const Adapter*> named;
  for (const NamedAdapter& source : options().lora_modules) {
    StatusOr<std::shared_ptr<Adapter>> adapter = ReadNamed(source);
    if (!adapter.ok()) return AboutAdapter(adapter.status(), source.name);
    for (const std::string& warning : (*adapter)->warnings) LogWarning("adapter ", Quoted(source.name), ": ", warning);
    named.push_back(adapter->get());
    kept_.emplace(named.size(), *std::move(adapter));
  }

  // Adapter slots fit comfortably if they leave half of the spare memory to the steps and the KV cache.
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
  RETURN_IF_ERROR(world.Agree(adapter.ok() ? CheckFinite(**adapter) : adapter.status()));
  const StatusOr<std::vector<uint8_t>> mine = CompareCopies(**adapter);
  RETURN_IF_ERROR(world.Agree(mine.status()));
  std::vector<std::vector<uint8_t>> by_rank;
  for (const std::string& theirs : world.AllGather(wire::Encode(*mine))) {
    by_rank.push_back(wire::Decode<std::vector<uint8_t>>(theirs));
  }
  const std::vector<uint8_t> copies_differ = DiffersOnAnyRank(by_rank);
  RETURN_IF_ERROR(world.Agree(copies_differ.size() == mine->size()
                                  ? OkStatus()
                                  : Invalid("the ranks see different files; is it still being written?")));
  SetReplacements(**adapter, copies_differ);
  return adapter;
}

Status AdapterStore::CheckFinite(const Adapter& adapter) const {
  const World& world = worker_.world();
  return moiety::CheckFinite(adapter, world.host_rank(), world.host_size(), threads_);
}

StatusOr<std::vector<uint8_t>> AdapterStore::CompareCopies(const Adapter& adapter) const {
  return CompareWithBase(adapter.copies, worker_.parameters(), worker_.backend().device());
}

StatusOr<std::shared_ptr<Adapter>> AdapterStore::Match(const std::string& config, TensorSet manifest) const {
  if (std::shared_ptr<Adapter> known = matches_->Find(config, manifest)) return known;
  ASSIGN_OR_RETURN(std::shared_ptr<Adapter> adapter, MatchAdapter(config, std::move(manifest), *model_));
  RETURN_IF_ERROR(CheckRoom(*plan_, *adapter, *model_, sharding_));
  matches_->Remember(config, *adapter);
  return adapter;
}

Status AdapterStore::Keep(uint64_t id, std::shared_ptr<Adapter> adapter, const std::vector<uint8_t>& copies_differ) {
  SetReplacements(*adapter, copies_differ);
  if (std::ranges::any_of(adapter->copies, &BaseCopy::differs)) {
    RETURN_IF_ERROR(CheckRoom(*plan_, *adapter, *model_, sharding_));
  }
  const std::lock_guard lock(mutex_);
  for (const std::string& warning : adapter->warnings) {
    if (warning != last_warning_) LogWarning("a pushed adapter: ", warning);
    last_warning_ = warning;
  }
  kept_.emplace(id, FreedInBackground(std::move(adapter)));
  return OkStatus();
}

std::shared_ptr<const Adapter> AdapterStore::Find(uint64_t id) const {
  const std::lock_guard lock(mutex_);
  return kept_.at(id);
}

void AdapterStore::Forget(uint64_t id) {
  std::unique_lock lock(mutex_);
  const auto forgotten = kept_.extract(id);
  lock.unlock();  // Before the adapter's memory is freed.
}

AdapterSummary AdapterStore::SummaryOf(uint64_t id) const {
  const std::shared_ptr<const Adapter> adapter = Find(id);
  int64_t bytes = 0;
  for (const HostTensor& tensor : adapter->source.tensors) bytes += tensor.bytes();
  return {StagesOf(*adapter, *model_), AdapterHostBytes(bytes, std::ssize(adapter->source.tensors))};
}

Status AdapterStore::RefreshExperts(int moe_layer) { return pool_->RefreshExperts(moe_layer); }

int AdapterStore::slots() const { return plan_->slots; }

int AdapterStore::max_lora_rank() const {
  int rank = 0;
  for (const TargetRoom& room : plan_->rooms) {
    rank = std::max({rank, std::ranges::max(room.ranks), std::ranges::max(room.shared_ranks)});
  }
  return rank;
}

void AdapterStore::AddCommands() {
  CommandTable& commands = worker_.commands();
  commands.Add(kBeginSlotLoads, [this](const std::vector<SlotLoad>& loads) {
    for (const SlotLoad& load : loads) pool_->BeginLoad(load.slot, Find(load.id));
    return OkStatus();
  });
  commands.Add(kFillSlot, [this](int32_t slot) { return pool_->Fill(slot); });
  commands.Add(kEndSlotLoad, [this](SlotLoadEnd end) { return pool_->EndLoad(end.slot, end.filled); });
  commands.Add(kRefillSlots, [this](NoRequest) { return pool_->Refill(); });
  commands.Add(kForgetAdapter, [this](uint64_t id) {
    Forget(id);
    return OkStatus();
  });
  commands.Add(kReportAdapterBytes, [this](NoRequest) { return plan_->bytes(); });
}

}  // namespace moiety
