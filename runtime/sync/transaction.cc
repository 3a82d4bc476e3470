#include "runtime/sync/transaction.h"

#include <algorithm>
#include <limits>
#include <utility>

#include "core/stopwatch.h"
#include "core/text.h"
#include "runtime/adapters/base_copies.h"
#include "runtime/adapters/store.h"
#include "runtime/balance/balancer.h"
#include "runtime/engine/engine.h"
#include "runtime/worker/commands.h"

namespace moiety {
namespace {

template <typename... Parts>
Status NotNow(const Parts&... parts) {
  return absl::FailedPreconditionError(absl::StrCat(parts...));
}

// The replies of a command that only each host's first rank answers, in the order of the hosts.
template <typename T>
std::vector<T> OnePerHost(std::vector<std::optional<T>> replies) {
  std::vector<T> values;
  for (std::optional<T>& reply : replies) {
    if (reply) values.push_back(*std::move(reply));
  }
  return values;
}

}  // namespace

Transaction::Transaction(const PushContext& context, PushRequest request)
    : context_(context), request_(std::move(request)), coverage_{.partial = request_.target.partial} {}

void Transaction::Cancel(const Status& cause) {
  {
    const std::lock_guard lock(mutex_);
    if (!cancelled_.ok()) return;
    cancelled_ = cause;
  }
  if (opened_) context_.engine.executor().Start(kCancelPush, {id_});
  context_.engine.Wake();
}

Status Transaction::cancelled() const {
  const std::lock_guard lock(mutex_);
  return cancelled_;
}

template <typename Body, typename Reply>
CommandResult<Reply> Transaction::RunOnRanks(BackgroundCommand<ForPush<Body>, Reply> command, Body body) {
  RETURN_IF_ERROR(cancelled());
  CommandResult<Reply> result = context_.engine.executor().Run(command, {id_, std::move(body)});
  RETURN_IF_ERROR(cancelled());
  return result;
}

Status Transaction::Await(const std::function<StatusOr<bool>(StepContext&)>& condition) {
  return context_.engine.Await([&](StepContext& step) -> StatusOr<bool> {
    RETURN_IF_ERROR(cancelled());
    return condition(step);
  });
}

// Checks the push's conditions against the version that it would replace, and returns the new version's number.
StatusOr<int64_t> Transaction::NextVersion(const std::optional<int64_t>& current, uint64_t base_id) const {
  const PushTarget& target = request_.target;
  if (request_.if_version && request_.if_version != current) {
    const std::string what = target.base ? "the base weights are" : "adapter " + Quoted(target.adapter) + " is";
    return NotNow("the push builds on version ", *request_.if_version, ", but ", what,
                  current ? absl::StrCat(" at version ", *current) : " not loaded");
  }
  if (request_.if_base_id && request_.if_base_id != base_id) {
    return NotNow("the push was made for the base weights with the id ", *request_.if_base_id,
                  ", but a push has replaced them, and their id is now ", base_id, "; check the base and push again");
  }
  if (request_.version) return *request_.version;
  if (current == std::numeric_limits<int64_t>::max()) return Invalid("no version follows ", *current, "; name one");
  return current.value_or(0) + 1;
}

std::optional<int64_t> Transaction::AdapterVersionNow() const {
  const std::optional<NamedVersion> named = context_.adapters.names().Find(request_.target.adapter);
  return named ? std::optional(named->version) : std::nullopt;
}

Status Transaction::Open() {
  OpenOrder order{request_.target};
  if (request_.target.base) {
    RETURN_IF_ERROR(OpenBase(order));
  } else {
    RETURN_IF_ERROR(context_.adapters.names().CheckPush(request_.target.adapter, /*host_bytes=*/0));
    RETURN_IF_ERROR(NextVersion(AdapterVersionNow(), context_.engine.status().base.id).status());
  }
  opened_ = true;
  return RunOnRanks(kOpenPush, std::move(order));
}

Status Transaction::OpenBase(OpenOrder& order) {
  return context_.engine.Call([&](StepContext& step) -> Status {
    // Whether the push brings the draft head is not known yet.
    RETURN_IF_ERROR(step.weights().CheckPush({.partial = coverage_.partial, .draft_head = true}));
    RETURN_IF_ERROR(NextVersion(step.base_version(), step.base_id()).status());
    if (request_.alone && !step.weights().whole()) order.write = BaseWrite::kOverDiscarded;
    if (request_.target.in_place) order.write = BaseWrite::kInPlace;
    context_.balancer.Freeze();
    balancer_frozen_ = true;
    // Staging touches live memory outside the devices' queues, where the last expert move may still be.
    RETURN_IF_ERROR(step.executor().Call(kSynchronizeDevice));
    ASSIGN_OR_RETURN(const std::vector<int64_t> spare_bytes, step.executor().Call(kSpareGpuBytes));
    order.spare_device_bytes = spare_bytes.front();
    return OkStatus();
  });
}

// The checks that need no other rank.
Status Transaction::AddToBatch(const std::vector<TensorSpec>& specs) {
  tensors_ += std::ssize(specs);
  if (tensors_ > kMaxPushedTensors) return Invalid("a push has at most ", kMaxPushedTensors, " tensors");
  const size_t known_deltas = deltas_.size();
  for (size_t i = 0; i < specs.size(); ++i) {
    RETURN_IF_ERROR(CheckSpec(specs[i]));
    bytes_ += specs[i].sent_bytes();
    if (bytes_ > kMaxPushedBytes) return absl::ResourceExhaustedError("the push is larger than any host holds");
    if (specs[i].delta) deltas_.push_back({batch_tensors_ + i, specs[i].name, specs[i].checksum});
  }
  batch_tensors_ += specs.size();
  if (deltas_.size() == known_deltas) return OkStatus();
  if (!request_.target.base || request_.target.in_place) return Invalid("only staged base weights take deltas");
  if (!request_.if_version) return Invalid("a delta needs if_version, the version that it builds on");
  if (!context_.engine.status().base.whole) return NotNow("the engine has no weights for a delta to build on");
  coverage_.has_deltas = true;
  return OkStatus();
}

StatusOr<std::vector<DeclareReply>> Transaction::Check(std::vector<TensorSpec> specs, bool last) {
  const size_t first = batch_tensors_;
  RETURN_IF_ERROR(AddToBatch(specs));
  const bool listed_earlier = tensors_ == 0 && !request_.target.same_tensors_as.empty();
  if (last && tensors_ == 0 && !listed_earlier) {
    return Invalid("the push has no tensors; was the iterator used up already?");
  }
  ASSIGN_OR_RETURN(auto replies, RunOnRanks(kDeclareTensors, DeclareOrder{std::move(specs), last}));
  const DeclareReply& reply = replies.front();
  if (listed_earlier) tensors_ = std::ssize(reply.needs.needed);
  coverage_.draft_head = reply.has_draft_head;
  // A tensor that the model skips has no checksum to verify.
  std::erase_if(deltas_, [&](const PendingDelta& delta) {
    return delta.index >= first && reply.needs.stored_dtypes[delta.index - first].empty();
  });

  // The switch checks these again, but here the refusal comes before the bytes are sent.
  if (!request_.target.base) {
    const int64_t host_bytes = AdapterHostBytes(std::max(bytes_, reply.adapter_bytes), tensors_);
    RETURN_IF_ERROR(context_.adapters.names().CheckPush(request_.target.adapter, host_bytes));
  } else if (last) {
    RETURN_IF_ERROR(context_.engine.Call([this](StepContext& step) { return step.weights().CheckPush(coverage_); }));
  }
  return replies;
}

Status Transaction::FindDeviceHosts() {
  const std::vector<int> hosts = HostNumbers(context_.host_leaders);
  ASSIGN_OR_RETURN(auto handles, RunOnRanks(kOfferDeviceInbox));
  ASSIGN_OR_RETURN(const std::vector<uint8_t> mapped, RunOnRanks(kTryDeviceInbox, OnePerHost(std::move(handles))));
  device_hosts_.assign(std::ranges::max(hosts) + 1, 1);
  for (size_t rank = 0; rank < hosts.size(); ++rank) device_hosts_[hosts[rank]] &= mapped[rank];
  return OkStatus();
}

StatusOr<std::vector<ReserveOrder>> Transaction::PlanReserve(const std::vector<DeclareReply>& replies, bool on_device) {
  if (on_device && device_hosts_.empty()) RETURN_IF_ERROR(FindDeviceHosts());
  const size_t count = replies[0].needs.needed.size();
  const std::vector<int> hosts = HostNumbers(context_.host_leaders);
  std::vector<ReserveOrder> orders(std::ranges::max(hosts) + 1, {.needed = std::vector<uint8_t>(count)});
  for (size_t rank = 0; rank < replies.size(); ++rank) {
    ReserveOrder& order = orders[hosts[rank]];
    order.host_bytes += replies[rank].host_bytes;
    order.on_device = on_device && device_hosts_[hosts[rank]] != 0;
    for (size_t i = 0; i < count; ++i) order.needed[i] |= replies[rank].needs.needed[i];
  }
  return orders;
}

StatusOr<Declared> Transaction::Declare(std::vector<TensorSpec> specs, const BatchOptions& options) {
  if ((options.flush || options.on_device) && !request_.target.base) {
    return Invalid("an adapter is checked as a whole, on the host, so it takes neither flush nor on_device");
  }
  RETURN_IF_ERROR(FinishStaging().status());
  // There is one DeviceInbox, and staging from it is quick.
  const bool overlap = options.flush && batch_tensors_ > 0 && !batch_on_device_;
  if (overlap) RETURN_IF_ERROR(Seal());
  if (options.flush && batch_on_device_) RETURN_IF_ERROR(Stage().status());
  if (batch_on_device_ || (options.on_device && batch_tensors_ > 0)) {
    return Invalid("tensors that are declared on_device are a batch of their own; flush before and after them");
  }

  Declared declared{.first_tensor = tensors_};
  const int64_t bytes_before = bytes_;
  ASSIGN_OR_RETURN(std::vector<DeclareReply> replies, Check(std::move(specs), options.last));
  if (options.on_device && !deltas_.empty()) return Invalid("a delta cannot be declared on_device");
  batch_on_device_ = options.on_device;
  ASSIGN_OR_RETURN(std::vector<ReserveOrder> orders, PlanReserve(replies, options.on_device));
  ASSIGN_OR_RETURN(auto layouts, RunOnRanks(kReserveStaging, std::move(orders)));
  declared.hosts = OnePerHost(std::move(layouts));
  declared.stored_dtypes = std::move(replies[0].needs.stored_dtypes);
  if (std::ranges::none_of(declared.hosts, &std::string::empty, &HostLayout::device_handle)) {
    committed_.device_bytes += bytes_ - bytes_before;
  }
  if (overlap) RETURN_IF_ERROR(StartStaging());
  return declared;
}

StatusOr<double> Transaction::IdleSeconds() {
  ASSIGN_OR_RETURN(auto replies, RunOnRanks(kReportIdleSeconds));
  return std::ranges::min(OnePerHost(std::move(replies)));
}

// Lets no request start, and waits until those that have started have finished.
Status Transaction::DrainRequests() {
  return Await([this](StepContext& step) -> StatusOr<bool> {
    if (!std::exchange(holding_admission_, true)) step.HoldAdmission(true);
    if (step.drained()) return true;
    if (step.stepping()) return false;
    if (!step.weights().refusal().ok()) {
      return NotNow("running requests cannot finish, since their weights are gone; choose another policy");
    }
    return NotNow("running requests cannot finish while the engine stands still; resume or wake it, or choose ",
                  "another policy");
  });
}

Status Transaction::BeginOverwrite(StepContext& step) {
  // A later batch may still bring the draft head, which the switch checks.
  BaseCoverage so_far = coverage_;
  so_far.draft_head = true;
  RETURN_IF_ERROR(step.weights().CheckPush(so_far));
  step.BeginOverwrite(coverage_);
  overwriting_ = true;
  return OkStatus();
}

Status Transaction::Seal() {
  const Stopwatch stopwatch;
  ASSIGN_OR_RETURN(auto sealed, RunOnRanks(kSealBatch));
  sealed_ = OnePerHost(std::move(sealed));
  sealed_deltas_ = std::exchange(deltas_, {});
  batch_tensors_ = 0;
  batch_on_device_ = false;
  committed_.staging_seconds += stopwatch.Seconds();
  return OkStatus();
}

Status Transaction::StartStaging() {
  if (request_.target.in_place) {
    if (request_.running == RunningPolicy::kFinish && !overwriting_) RETURN_IF_ERROR(DrainRequests());
    const auto no_readers = context_.engine.ExcludeBaseReaders();
    RETURN_IF_ERROR(Await([this](StepContext& step) -> StatusOr<bool> {
      RETURN_IF_ERROR(BeginOverwrite(step));
      return true;
    }));
  }
  RETURN_IF_ERROR(cancelled());
  staging_ = context_.engine.executor().Start(kStageBatch, {id_, std::exchange(sealed_, {})});
  return OkStatus();
}

// Does nothing unless a batch is being staged.
StatusOr<std::vector<StageReply>> Transaction::FinishStaging() {
  if (!staging_.valid()) return std::vector<StageReply>();
  CommandResult<StageReply> replies = staging_.get();
  RETURN_IF_ERROR(cancelled());
  RETURN_IF_ERROR(replies.status());
  RETURN_IF_ERROR(VerifyDeltas(*replies));
  double seconds = 0;
  for (const StageReply& reply : *replies) {
    committed_.quantised.elements += reply.base.quantised.elements;
    committed_.quantised.changed_codes += reply.base.quantised.changed_codes;
    seconds = std::max(seconds, reply.seconds);
  }
  committed_.staging_seconds += seconds;
  return replies;
}

StatusOr<std::vector<StageReply>> Transaction::Stage() {
  RETURN_IF_ERROR(FinishStaging().status());
  RETURN_IF_ERROR(Seal());
  RETURN_IF_ERROR(StartStaging());
  return FinishStaging();
}

Status Transaction::VerifyDeltas(const std::vector<StageReply>& replies) {
  for (const PendingDelta& delta : std::exchange(sealed_deltas_, {})) {
    uint64_t sum = 0;
    for (const StageReply& reply : replies) sum += reply.base.delta_checksums[delta.index];
    if (sum == delta.checksum) continue;
    return absl::DataLossError(absl::StrCat("with its delta, ", Quoted(delta.name),
                                            " does not match its checksum: the delta builds on other values than the "
                                            "engine has; send the whole tensor"));
  }
  return OkStatus();
}

Status Transaction::Flush() {
  if (!request_.target.base) return Invalid("an adapter is checked as a whole, so it cannot be flushed");
  return Stage().status();
}

StatusOr<Committed> Transaction::Commit(const std::function<void()>& switched) {
  RETURN_IF_ERROR(FinishStaging().status());
  if (request_.target.base || tensors_ == 0) RETURN_IF_ERROR(Check({}, /*last=*/true).status());
  RETURN_IF_ERROR(request_.target.base ? CommitBase(switched) : CommitAdapter(switched));
  return committed_;
}

StatusOr<AdapterSummary> Transaction::KeepAdapter(const std::string& first_base_copy) {
  KeepOrder order;
  if (!first_base_copy.empty()) {
    StatusOr<std::vector<std::vector<uint8_t>>> by_rank;
    const Status readable = context_.engine.ReadBase([&](const BaseStatus&) {
      by_rank = RunOnRanks(kCompareBaseCopies);
      return OkStatus();
    });
    if (!readable.ok()) {
      return NotNow("tensor ", Quoted(first_base_copy), " has to be compared with the base weights, but ",
                    readable.message(), ", or leave the tensor out");
    }
    RETURN_IF_ERROR(by_rank.status());
    order.copies_differ = DiffersOnAnyRank(*by_rank);
  }
  order.adapter_id = adapter_id_ = context_.adapters.NewId();
  ASSIGN_OR_RETURN(const std::vector<AdapterSummary> summaries, RunOnRanks(kKeepAdapter, std::move(order)));
  return summaries.front();
}

Status Transaction::CommitAdapter(const std::function<void()>& switched) {
  ASSIGN_OR_RETURN(const std::vector<StageReply> staged, Stage());
  ASSIGN_OR_RETURN(const AdapterSummary summary, KeepAdapter(staged.front().first_base_copy));
  AdapterRegistry& adapters = context_.adapters;
  return Await([&](StepContext& step) -> StatusOr<bool> {
    const Stopwatch stopwatch;
    ASSIGN_OR_RETURN(committed_.version, NextVersion(AdapterVersionNow(), step.base_id()));
    // If an adapter slot is idle, the switch waits until it has been filled, so that no request has to.
    if (!std::exchange(adapter_adopted_, true)) adapters.Adopt(adapter_id_, summary);
    if (adapters.Loading(adapter_id_)) return false;

    RETURN_IF_ERROR(adapters.Commit(request_.target.adapter, adapter_id_, committed_.version));
    step.AdapterChanged(request_.target.adapter, request_.running);
    committed_.commit_id = std::exchange(adapter_id_, 0);
    committed_.base_id = step.base_id();
    adapters.Release(committed_.commit_id);
    switched();
    committed_.switch_seconds = stopwatch.Seconds();
    return true;
  });
}

Status Transaction::CommitBase(const std::function<void()>& switched) {
  RETURN_IF_ERROR(Stage().status());
  if (request_.running == RunningPolicy::kFinish) RETURN_IF_ERROR(DrainRequests());
  const auto no_readers = context_.engine.ExcludeBaseReaders();
  return Await([&](StepContext& step) -> StatusOr<bool> {
    const Stopwatch stopwatch;
    ASSIGN_OR_RETURN(committed_.version, NextVersion(step.base_version(), step.base_id()));
    RETURN_IF_ERROR(step.weights().CheckPush(coverage_));
    step.BeginOverwrite(coverage_);
    overwriting_ = false;
    if (Status applied = step.executor().Call(kApplyBase, {id_}); !applied.ok()) {
      step.FailOverwrite(applied);
      return applied;
    }
    step.CommitBase(coverage_, committed_.version, request_.running);
    committed_.commit_id = committed_.base_id = step.base_id();
    switched();
    committed_.switch_seconds = stopwatch.Seconds();
    return true;
  });
}

Status Transaction::Close(const Status& failure) {
  Executor& executor = context_.engine.executor();
  if (staging_.valid()) {
    executor.Run(kCancelPush, {id_}).IgnoreError();
    staging_.get().IgnoreError();
  }
  if (opened_) executor.Run(kClosePush, {id_}).IgnoreError();
  if (adapter_id_ != 0 && !adapter_adopted_) executor.Start(kForgetAdapter, std::exchange(adapter_id_, 0));
  if (!balancer_frozen_ && adapter_id_ == 0) return failure;

  const auto undo = [&](StepContext& step) {
    if (overwriting_) step.FailOverwrite(failure);
    if (holding_admission_) step.HoldAdmission(false);
    if (balancer_frozen_) context_.balancer.Thaw();
    if (adapter_id_ != 0) context_.adapters.Release(adapter_id_);
    return OkStatus();
  };
  context_.engine.Call(undo).IgnoreError();  // It fails only once the engine has stopped.
  if (!overwriting_) return failure;
  Status explained(failure.code(),
                   absl::StrCat(failure.message(), "; the engine will not generate until a whole push succeeds"));
  failure.ForEachPayload(
      [&](absl::string_view type, const absl::Cord& payload) { explained.SetPayload(type, payload); });
  return explained;
}

}  // namespace moiety
