#include "runtime/sync/rank_sync.h"

#include <malloc.h>

#include <algorithm>
#include <atomic>
#include <chrono>

#include "core/host_memory.h"
#include "core/parallel_for.h"
#include "core/text.h"
#include "core/wire.h"
#include "runtime/adapters/store.h"
#include "runtime/sync/checksum.h"
#include "runtime/sync/commands.h"
#include "runtime/sync/inbox.h"
#include "runtime/sync/staging_pool.h"
#include "runtime/worker/worker.h"

namespace moiety {
namespace {

constexpr int kMaxThreads = 8;           // And half of a rank's cores, so that generation keeps some.
constexpr int kMaxHandoverThreads = 12;  // Enough to fill a PCIe link.
constexpr size_t kMostKeptSpecs = 8;
// Most jobs of a small push end within this, which saves them a step's wait each.
constexpr std::chrono::microseconds kBriefJob{300};

template <typename T>
bool Ready(const std::future<T>& future, std::chrono::microseconds wait = {}) {
  return future.wait_for(wait) == std::future_status::ready;
}

template <typename T>
StatusOr<std::string> Encoded(const StatusOr<T>& value) {
  if (!value.ok()) return value.status();
  return wire::Encode(*value);
}

TensorSet WithoutBytes(std::span<const TensorSpec> specs) {
  TensorSet manifest;
  manifest.tensors.reserve(specs.size());
  for (const TensorSpec& spec : specs) manifest.tensors.push_back({spec.name, spec.dtype, spec.shape});
  return manifest;
}

StatusOr<PushReply> Poll(std::future<StatusOr<std::string>>& job, std::chrono::microseconds wait = {}) {
  if (!job.valid() || !Ready(job, wait)) return PushReply();
  ASSIGN_OR_RETURN(std::string reply, job.get());
  return PushReply(std::move(reply));
}

}  // namespace

// While a job runs, the main thread touches only `inbox`, `cancelled` and `job`.
struct RankSync::Push {
  PushTarget target;
  std::shared_ptr<Inbox> inbox;   // On a host's leader.
  std::vector<TensorSpec> specs;  // Declared and not yet staged.
  Specs at_once;                  // In their place, an adapter's that came in one piece.
  std::shared_future<StatusOr<std::shared_ptr<Adapter>>> matched;  // Of those, while their bytes arrive.
  std::shared_ptr<Segment> segment;
  std::unique_ptr<BaseStage> base;
  bool needs_head = false;  // An earlier push left it half written.
  std::shared_ptr<Adapter> adapter;
  std::atomic<bool> cancelled = false;
  std::future<StatusOr<std::string>> job;  // Last, since destroying it waits for the job.
};

RankSync::RankSync(Worker& worker, AdapterStore& adapters)
    : worker_(worker),
      adapters_(adapters),
      host_(HostNumbers(worker.world().host_leaders())[worker.world().rank()]),
      threads_(std::clamp(CoresFor(worker.world().host_size()) / 2, 1, kMaxThreads)),
      handover_threads_(std::clamp(CoresFor() * 3 / 4, 1, kMaxHandoverThreads)),
      pool_(std::make_unique<StagingPool>()) {
  worker.AddCommand(kPushCommand,
                    [this](const std::string& command) { return Encoded(Handle(wire::Decode<PushCommand>(command))); });
}

RankSync::~RankSync() {
  for (const auto& [id, push] : pushes_) push->cancelled = true;
  for (const auto& [id, push] : pushes_) {
    if (push->job.valid()) push->job.wait();
  }
}

StatusOr<std::shared_ptr<Inbox>> RankSync::FindInbox(const std::string& id) const {
  const std::lock_guard lock(mutex_);
  const auto found = pushes_.find(id);
  if (found == pushes_.end() || !found->second->inbox) {
    return absl::NotFoundError(absl::StrCat("the push ", Quoted(id), " is not open; CommitPush tells how it ended"));
  }
  return found->second->inbox;
}

RankSync::Reply RankSync::Handle(const PushCommand& command) {
  if (command.step == PushStep::kDrop) return Drop(command.id);
  if (command.step == PushStep::kOpen) {
    RETURN_IF_ERROR(Open(command));
    return PushReply("");
  }
  const auto found = pushes_.find(command.id);
  MOIETY_CHECK(found != pushes_.end(), "a command names a push that is not open");
  Push& push = *found->second;
  switch (command.step) {
    case PushStep::kPoll:
      return Poll(push.job);
    case PushStep::kIdle: {
      if (!push.inbox) return PushReply("");
      ASSIGN_OR_RETURN(const double seconds, push.inbox->IdleSeconds());
      return PushReply(wire::Encode(seconds));
    }
    case PushStep::kKeep:
      RETURN_IF_ERROR(Keep(push, command));
      return PushReply("");
    case PushStep::kApply:
      RETURN_IF_ERROR(Apply(push));
      return PushReply("");
    case PushStep::kStage:
      if (push.base && push.target.in_place) Tear(push);
      return Start(push, command);
    default:
      return Start(push, command);
  }
}

Status RankSync::Open(const PushCommand& command) {
  auto push = std::make_shared<Push>();
  push->target = wire::Decode<PushTarget>(command.argument);
  if (worker_.world().host_rank() == 0) push->inbox = std::make_shared<Inbox>();
  if (const std::string& earlier = push->target.same_tensors_as; !earlier.empty()) {
    const auto kept = std::ranges::find(kept_specs_, earlier, &std::pair<std::string, Specs>::first);
    if (kept == kept_specs_.end()) {
      return absl::NotFoundError(
          absl::StrCat("the tensors of the push ", Quoted(earlier), " are not known; list them"));
    }
    push->at_once = kept->second;
  }
  if (push->target.base) {
    Device& device = worker_.backend().device();
    // Jobs use live memory beside the queue, where the last move of an expert may still be.
    const Status synchronized = device.Synchronize();
    const int64_t spare = device.is_gpu() ? std::max<int64_t>(worker_.SpareBytes(), 0) : 0;
    RETURN_IF_ERROR(synchronized);
    push->base = std::make_unique<BaseStage>(worker_.parameters(), device, push->target.in_place, spare);
    push->needs_head = head_torn_;
  }
  const std::lock_guard lock(mutex_);
  pushes_[command.id] = std::move(push);
  return OkStatus();
}

Status RankSync::Keep(Push& push, const PushCommand& command) {
  RETURN_IF_ERROR(adapters_.Keep(wire::Decode<uint64_t>(command.argument), std::move(push.adapter)));
  if (push.segment) std::exchange(push.segment, nullptr)->SetWarm();
  if (!push.at_once || !push.target.same_tensors_as.empty()) return OkStatus();
  kept_specs_.emplace_back(command.id, push.at_once);
  if (kept_specs_.size() > kMostKeptSpecs) {
    push.at_once = std::move(kept_specs_.front().second);  // To be freed with the push, off this thread.
    kept_specs_.pop_front();
  }
  return OkStatus();
}

Status RankSync::Apply(Push& push) {
  push.base->Apply();
  if (Status copied = worker_.backend().device().Synchronize(); !copied.ok()) {
    Tear(push);
    return copied;
  }
  head_torn_ = false;
  adapters_.SetBaseWhole(true);
  return OkStatus();
}

void RankSync::Tear(const Push& push) {
  head_torn_ |= push.base->has_draft_head();
  adapters_.SetBaseWhole(false);
}

RankSync::Reply RankSync::Start(Push& push, const PushCommand& command) {
  RETURN_IF_ERROR(CatchExhaustion([&] {
    push.job = std::async(std::launch::async, [this, &push, command]() -> StatusOr<std::string> {
      std::string reply;
      RETURN_IF_ERROR(CatchExhaustion([&]() -> Status {
        ASSIGN_OR_RETURN(reply, RunJob(push, command));
        return OkStatus();
      }));
      return reply;
    });
    return OkStatus();
  }));
  return Poll(push.job, kBriefJob);
}

RankSync::Reply RankSync::Drop(const std::string& id) {
  const auto found = pushes_.find(id);
  if (found == pushes_.end()) return PushReply("");
  std::shared_ptr<Push> push = found->second;
  push->cancelled = true;
  if (push->inbox) push->inbox->Fail(absl::NotFoundError("the push has ended; CommitPush tells how")).IgnoreError();
  if (push->job.valid() && !Ready(push->job)) return PushReply();
  {
    const std::lock_guard lock(mutex_);
    pushes_.erase(found);
  }
  // Giving memory back takes many steps' time. Without a thread to spare, it happens here.
  freeing_.remove_if([](const std::future<void>& future) { return Ready(future); });
  CatchExhaustion([&] {
    freeing_.push_back(std::async(std::launch::async, [last = std::move(push)]() mutable {
      last.reset();
      malloc_trim(0);  // Or each of the allocator's many arenas would come to keep a few chunks' worth.
    }));
    return OkStatus();
  }).IgnoreError();
  return PushReply("");
}

StatusOr<std::string> RankSync::RunJob(Push& push, const PushCommand& command) {
  switch (command.step) {
    case PushStep::kDeclare:
      return Declare(push, command.argument);
    case PushStep::kReserve:
      return push.inbox ? Reserve(push, command.argument) : "";
    case PushStep::kSeal:
      return push.inbox ? Encoded(push.inbox->Seal()) : "";
    case PushStep::kStage:
      return Stage(push, command.argument);
    default:
      return Encoded(ChecksumRegions(worker_.parameters(), worker_.backend().device(),
                                     wire::Decode<std::vector<MatrixId>>(command.argument),
                                     {threads_, &push.cancelled}));
  }
}

StatusOr<std::string> RankSync::Declare(Push& push, const std::string& argument) {
  auto order = wire::Decode<DeclareOrder>(argument);
  // Every rank has mapped the batch before this one by now.
  if (push.inbox) push.inbox->Release();
  if (!push.base) return DeclareAdapter(push, std::move(order));
  DeclareReply reply;
  ASSIGN_OR_RETURN(reply.needs, push.base->Declare(order.specs));
  std::ranges::move(order.specs, std::back_inserter(push.specs));
  if (order.last) RETURN_IF_ERROR(push.base->RequireComplete(push.target.partial));
  if (order.last && push.needs_head && !push.base->has_draft_head()) {
    return absl::FailedPreconditionError(
        "a failed push has half written the draft head; send it with the other weights");
  }
  reply.host_bytes = push.base->awaited_host_bytes();
  return wire::Encode(reply);
}

StatusOr<std::string> RankSync::DeclareAdapter(Push& push, DeclareOrder order) {
  if (push.matched.valid()) return Invalid("tensors are declared after a BeginPush without more_tensors");
  DeclareReply reply;
  if (!order.last) {
    reply.needs.needed.assign(order.specs.size(), 1);
    std::ranges::move(order.specs, std::back_inserter(push.specs));
    return wire::Encode(reply);
  }
  const bool repeated = push.at_once != nullptr;
  if (!repeated) push.at_once = std::make_shared<const std::vector<TensorSpec>>(std::move(order.specs));
  push.matched = std::async(std::launch::async, [this, config = push.target.config, specs = push.at_once] {
    return adapters_.Match(config, WithoutBytes(*specs));
  });
  // New names are worth refusing before their bytes are sent.
  if (!repeated && worker_.world().rank() == 0) RETURN_IF_ERROR(push.matched.get().status());
  reply.needs.needed.assign(push.at_once->size(), 1);
  return wire::Encode(reply);
}

StatusOr<std::string> RankSync::Reserve(Push& push, const std::string& argument) {
  const ReserveOrder order = wire::Decode<std::vector<ReserveOrder>>(argument)[host_];
  const auto specs = std::span<const TensorSpec>(push.at_once ? *push.at_once : push.specs).last(order.needed.size());
  const bool reusable = push.at_once && push.target.unshared;
  if (reusable) push.segment = pool_->TakeSpare(Inbox::RoomFor(specs));
  if (push.segment) return Encoded(push.inbox->Reserve(specs, order.needed, push.segment));

  int64_t bytes = order.host_bytes;
  for (size_t i = 0; i < specs.size(); ++i) bytes += order.needed[i] != 0 ? specs[i].sent_bytes() : 0;
  {
    const std::lock_guard lock(mutex_);
    for (const auto& [id, open] : pushes_) bytes += open->inbox->awaited_bytes();
  }
  RETURN_IF_ERROR(
      RequireHostBytes(bytes, "staging", push.base ? "push in place, or a part at a time" : "unload some adapters"));
  if (reusable) {
    ASSIGN_OR_RETURN(push.segment, pool_->Create(Inbox::RoomFor(specs)));
  }
  return Encoded(push.inbox->Reserve(specs, order.needed, push.segment));
}

StatusOr<std::shared_ptr<const std::byte>> RankSync::Map(Push& push, const HostLayout& layout) {
  if (!layout.segment) return MapSharedFile(layout.file);
  ASSIGN_OR_RETURN(push.segment, pool_->Open(layout.file));
  return std::shared_ptr<const std::byte>(push.segment, push.segment->data());
}

StatusOr<std::string> RankSync::Stage(Push& push, const std::string& argument) {
  const HostLayout layout = wire::Decode<std::vector<HostLayout>>(argument)[host_];
  const std::vector<TensorSpec> batch = std::exchange(push.specs, {});
  const std::vector<TensorSpec>& specs = push.at_once ? *push.at_once : batch;
  MOIETY_CHECK(layout.offsets.size() == specs.size(), "a host and its rank disagree about a push");
  std::shared_ptr<const std::byte> memory;
  if (!specs.empty()) {
    ASSIGN_OR_RETURN(memory, Map(push, layout));
  }
  const auto data = [&](size_t i) {
    return layout.offsets[i] == kNotNeeded ? nullptr : memory.get() + layout.offsets[i];
  };
  if (push.base) {
    std::vector<Arrival> arrivals;
    arrivals.reserve(specs.size());
    for (size_t i = 0; i < specs.size(); ++i) arrivals.push_back({&specs[i], data(i)});
    return Encoded(push.base->Stage(arrivals, {threads_, &push.cancelled}));
  }

  const auto matched = std::exchange(push.matched, {});
  StatusOr<std::shared_ptr<Adapter>> adapter =
      matched.valid() ? matched.get() : adapters_.Match(push.target.config, WithoutBytes(specs));
  ASSIGN_OR_RETURN(push.adapter, std::move(adapter));
  TensorSet& source = push.adapter->source;
  MOIETY_CHECK(source.tensors.size() == specs.size(), "matching has changed an adapter's tensors");
  source.owners = {memory};
  for (size_t i = 0; i < specs.size(); ++i) source.tensors[i].data = data(i);
  RETURN_IF_ERROR(adapters_.CheckValues(*push.adapter, layout.finite));
  return "";
}

}  // namespace moiety
