#include "runtime/sync/rank_sync.h"

#include <malloc.h>

#include <algorithm>
#include <atomic>
#include <iterator>
#include <span>

#include "core/parallel_for.h"
#include "core/stopwatch.h"
#include "core/text.h"
#include "runtime/sync/device_inbox.h"
#include "runtime/sync/host_staging.h"

namespace moiety {
namespace {

constexpr int kMaxThreads = 8;           // And at most half of a rank's cores, so that generation keeps some.
constexpr int kMaxHandoverThreads = 12;  // Enough to fill a PCIe link.

}  // namespace

// Exactly one of `base` and `adapter` is set.
struct RankSync::Push {
  Push(StagingPool& pool, const PushTarget& target, bool first_rank_of_host, Device& device)
      : partial(target.partial), host(pool, target, first_rank_of_host), device_inbox(device) {}

  // The tensors that have been declared and not yet sealed.
  std::span<const TensorSpec> batch() const { return adapter ? adapter->specs() : base_batch; }

  const bool partial;
  HostStaging host;
  DeviceInbox device_inbox;
  std::unique_ptr<BaseStage> base;
  std::vector<TensorSpec> base_batch;
  std::optional<std::vector<TensorSpec>> sealed_batch;  // Of base weights, until it is staged.
  std::unique_ptr<AdapterStage> adapter;
  std::atomic<bool> cancelled = false;
};

RankSync::RankSync(Worker& worker, AdapterStore& adapters)
    : worker_(worker),
      adapters_(adapters),
      host_(HostNumbers(worker.world().host_leaders())[worker.world().rank()]),
      threads_(std::clamp(CoresFor(worker.world().host_size()) / 2, 1, kMaxThreads)),
      handover_threads_(std::clamp(CoresFor() * 3 / 4, 1, kMaxHandoverThreads)) {
  AddCommands();
}

RankSync::~RankSync() = default;

void RankSync::AddCommands() {
  CommandTable& commands = worker_.commands();
  commands.Add(kOpenPush, [this](const auto& order) { return Open(order.id, order.body); });
  commands.Add(kDeclareTensors, [this](auto order) { return Declare(Get(order.id), std::move(order.body)); });
  commands.Add(kReserveStaging, [this](const auto& order) { return Reserve(Get(order.id), order.body[host_]); });
  commands.Add(kReportIdleSeconds, [this](const auto& order) -> StatusOr<std::optional<double>> {
    const std::shared_ptr<Inbox>& inbox = Get(order.id).host.inbox();
    if (!inbox) return std::nullopt;
    return inbox->IdleSeconds();
  });
  commands.Add(kOfferDeviceInbox, [this](const auto& order) -> StatusOr<std::optional<std::string>> {
    Push& push = Get(order.id);
    if (!push.host.inbox()) return std::nullopt;
    return push.device_inbox.Offer();
  });
  commands.Add(kTryDeviceInbox, [this](const auto& order) -> StatusOr<uint8_t> {
    if (worker_.world().host_rank() != 0 && worker_.options().disable_custom_all_reduce) return 0;
    return Get(order.id).device_inbox.Prepare(order.body[host_], worker_.parameters().bytes());
  });
  commands.Add(kSealBatch, [this](const auto& order) { return Seal(Get(order.id)); });
  commands.Add(kStageBatch, [this](const auto& order) { return Stage(Get(order.id), order.body[host_]); });
  commands.Add(kCompareBaseCopies, [this](const auto& order) { return Get(order.id).adapter->CompareCopies(); });
  commands.Add(kKeepAdapter, [this](const auto& order) { return Keep(order.id, order.body); });
  commands.Add(kApplyBase, [this](const auto& order) { return Get(order.id).base->Apply(); });
  commands.Add(kCancelPush, [this](const auto& order) {
    if (const std::shared_ptr<Push> push = Find(order.id)) push->cancelled = true;
    return OkStatus();
  });
  commands.Add(kClosePush, [this](const auto& order) {
    Close(order.id);
    return OkStatus();
  });
  commands.Add(kChecksumBase, [this](const std::vector<MatrixId>& matrices) {
    return ChecksumRegions(worker_.parameters(), worker_.backend().device(), matrices, {threads_});
  });
}

std::shared_ptr<RankSync::Push> RankSync::Find(const std::string& id) const {
  const std::lock_guard lock(mutex_);
  const auto found = pushes_.find(id);
  return found == pushes_.end() ? nullptr : found->second;
}

RankSync::Push& RankSync::Get(const std::string& id) const {
  const std::shared_ptr<Push> push = Find(id);
  MOIETY_CHECK(push != nullptr, "a command names a push that is not open");
  return *push;
}

StatusOr<std::shared_ptr<Inbox>> RankSync::FindInbox(const std::string& id) const {
  const std::lock_guard lock(mutex_);
  const auto found = pushes_.find(id);
  if (found == pushes_.end() || !found->second->host.inbox()) {
    return absl::NotFoundError(absl::StrCat("the push ", Quoted(id), " is not open; CommitPush tells how it ended"));
  }
  return found->second->host.inbox();
}

Status RankSync::Open(const std::string& id, const OpenOrder& order) {
  const PushTarget& target = order.target;
  Device& device = worker_.backend().device();
  auto push = std::make_shared<Push>(pool_, target, worker_.world().host_rank() == 0, device);
  if (target.base) {
    push->base = std::make_unique<BaseStage>(worker_.parameters(), device, order.write, order.spare_device_bytes);
  } else {
    TensorList earlier_list;
    if (!target.same_tensors_as.empty()) {
      ASSIGN_OR_RETURN(earlier_list, recent_lists_.Find(target.same_tensors_as));
    }
    push->adapter = std::make_unique<AdapterStage>(adapters_, target.config, std::move(earlier_list),
                                                   /*refuse_early=*/worker_.world().rank() == 0);
  }
  const std::lock_guard lock(mutex_);
  pushes_[id] = std::move(push);
  return OkStatus();
}

StatusOr<DeclareReply> RankSync::Declare(Push& push, DeclareOrder order) {
  // Once every rank has staged the previous batch, its file can be closed.
  if (push.host.inbox() && !push.sealed_batch) push.host.inbox()->Release();
  if (push.adapter) return push.adapter->Declare(std::move(order));

  ASSIGN_OR_RETURN(Needs needs, push.base->Declare(order.specs));
  std::ranges::move(order.specs, std::back_inserter(push.base_batch));
  if (order.last) RETURN_IF_ERROR(push.base->RequireComplete(push.partial));
  return DeclareReply{.needs = std::move(needs),
                      .host_bytes = push.base->awaited_host_bytes(),
                      .has_draft_head = push.base->has_draft_head()};
}

StatusOr<std::optional<HostLayout>> RankSync::Reserve(Push& push, const ReserveOrder& order) const {
  if (!push.host.inbox()) return std::nullopt;
  const std::span<const TensorSpec> specs = push.batch().last(order.needed.size());
  if (order.on_device) {
    if (const std::optional<SharedBuffer> room = push.device_inbox.Reserve(Inbox::RoomFor(specs, order.needed))) {
      const DeviceStaging place{&push.device_inbox.device(), room->memory, room->handle};
      return push.host.inbox()->Reserve(specs, order.needed, /*segment=*/nullptr, place);
    }
  }
  int64_t promised_bytes = 0;
  {
    const std::lock_guard lock(mutex_);
    for (const auto& [id, open] : pushes_) promised_bytes += open->host.inbox()->awaited_bytes();
  }
  const bool whole_adapter = push.adapter && push.adapter->declared_at_once();
  return push.host.Reserve(specs, order, whole_adapter, promised_bytes);
}

StatusOr<std::optional<HostLayout>> RankSync::Seal(Push& push) {
  if (push.base) {
    push.base->EndBatch();
    push.sealed_batch = std::exchange(push.base_batch, {});
  }
  if (!push.host.inbox()) return std::nullopt;
  return push.host.inbox()->Seal();
}

StatusOr<StageReply> RankSync::StageBase(Push& push, const HostLayout& layout) const {
  const std::vector<TensorSpec> specs = std::exchange(push.sealed_batch, std::nullopt).value();
  MOIETY_CHECK(layout.offsets.size() == specs.size(), "a host and its rank disagree about a push");
  const bool on_device = !layout.device_handle.empty();
  std::shared_ptr<const void> memory;
  if (on_device) {
    ASSIGN_OR_RETURN(memory, push.device_inbox.Map(layout.device_handle));
  } else if (!specs.empty()) {
    ASSIGN_OR_RETURN(memory, push.host.Map(layout));
  }
  const auto* const start = static_cast<const std::byte*>(memory.get());
  std::vector<Arrival> arrivals;
  arrivals.reserve(specs.size());
  for (size_t i = 0; i < specs.size(); ++i) {
    arrivals.push_back({&specs[i], layout.offsets[i] == kNotNeeded ? nullptr : start + layout.offsets[i]});
  }
  DeviceInbox* const inbox = on_device ? &push.device_inbox : nullptr;
  ASSIGN_OR_RETURN(StagedBatch staged, push.base->Stage(arrivals, {threads_, &push.cancelled}, inbox));
  return StageReply{.base = std::move(staged)};
}

StatusOr<StageReply> RankSync::Stage(Push& push, const HostLayout& layout) const {
  const Stopwatch stopwatch;
  StageReply reply;
  if (push.base) {
    ASSIGN_OR_RETURN(reply, StageBase(push, layout));
  } else {
    ASSIGN_OR_RETURN(const std::shared_ptr<const std::byte> memory, push.host.Map(layout));
    ASSIGN_OR_RETURN(reply, push.adapter->Stage(layout, memory));
  }
  reply.seconds = stopwatch.Seconds();
  return reply;
}

StatusOr<AdapterSummary> RankSync::Keep(const std::string& id, const KeepOrder& order) {
  Push& push = Get(id);
  ASSIGN_OR_RETURN(const AdapterSummary summary, push.adapter->Keep(order));
  push.host.HandToAdapter();
  if (TensorList list = push.adapter->new_list()) recent_lists_.Remember(id, std::move(list));
  return summary;
}

void RankSync::Close(const std::string& id) {
  std::shared_ptr<Push> push = Find(id);
  if (!push) return;  // Open failed on this rank.
  if (push->host.inbox()) push->host.inbox()->End(absl::NotFoundError("the push has ended; CommitPush tells how"));
  push->device_inbox.Release();  // At once, since a colocated trainer wakes the KV cache next.
  const std::lock_guard lock(mutex_);
  pushes_.erase(id);
  // Giving gigabytes back takes long enough that the sender's commit should not wait for it.
  freeing_.remove_if(IsReady<void>);
  freeing_.push_back(std::async(std::launch::async, [last = std::move(push)]() mutable {
    last.reset();
    malloc_trim(0);  // Otherwise each of the allocator's many arenas would come to keep a few chunks' worth.
  }));
}

}  // namespace moiety
