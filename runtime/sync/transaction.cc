#include "runtime/sync/transaction.h"

#include <algorithm>
#include <chrono>
#include <limits>
#include <thread>

#include "core/text.h"
#include "core/wire.h"
#include "runtime/adapters/registry.h"
#include "runtime/balance/balancer.h"
#include "runtime/engine/engine.h"

namespace moiety {
namespace {

using Clock = std::chrono::steady_clock;

constexpr std::chrono::microseconds kShortestPause{200};
constexpr std::chrono::microseconds kLongestPause{20'000};

double SecondsSince(Clock::time_point start) { return std::chrono::duration<double>(Clock::now() - start).count(); }

template <typename... Parts>
Status Unready(const Parts&... parts) {
  return absl::FailedPreconditionError(absl::StrCat(parts...));
}

// The replies of the hosts' leaders.
template <typename T>
std::vector<T> FromHosts(const std::vector<std::string>& replies, const std::vector<int>& host_leaders) {
  std::vector<T> values;
  for (int rank = 0; rank < std::ssize(replies); ++rank) {
    if (host_leaders[rank] == rank) values.push_back(wire::Decode<T>(replies[rank]));
  }
  return values;
}

}  // namespace

Transaction::Transaction(const PushScene& scene, PushRequest request) : scene_(scene), request_(std::move(request)) {}

void Transaction::Cancel(const Status& cause) {
  const std::lock_guard lock(mutex_);
  cancelled_.Update(cause);
}

Status Transaction::cancelled() const {
  const std::lock_guard lock(mutex_);
  return cancelled_;
}

StatusOr<std::vector<std::string>> Transaction::Send(StepContext& context, PushStep step, const std::string& argument) {
  return context.executor().Call(kPushCommand, wire::Encode(PushCommand{step, id_, argument}));
}

// Asks between steps, ever more rarely, so that the waiting costs generation little.
Status Transaction::WaitUntil(const std::function<StatusOr<bool>(StepContext&)>& reached, bool cancellable) {
  const Clock::time_point start = Clock::now();
  while (true) {
    bool done = false;
    RETURN_IF_ERROR(scene_.engine.Call([&](StepContext& context) -> Status {
      if (cancellable) RETURN_IF_ERROR(cancelled());
      ASSIGN_OR_RETURN(done, reached(context));
      return OkStatus();
    }));
    if (done) return OkStatus();
    std::this_thread::sleep_for(
        std::clamp<Clock::duration>((Clock::now() - start) / 32, kShortestPause, kLongestPause));
  }
}

StatusOr<std::vector<std::string>> Transaction::Collect(PushStep first, PushStep again, const std::string& argument) {
  std::vector<PushReply> replies(scene_.host_leaders.size());
  bool started = false;
  const auto all_replied = [&](StepContext& context) -> StatusOr<bool> {
    ASSIGN_OR_RETURN(const auto answers, started ? Send(context, again) : Send(context, first, argument));
    started = true;
    for (size_t rank = 0; rank < replies.size(); ++rank) {
      if (!replies[rank]) replies[rank] = wire::Decode<PushReply>(answers[rank]);
    }
    return std::ranges::all_of(replies, &PushReply::has_value);
  };
  RETURN_IF_ERROR(WaitUntil(all_replied, /*cancellable=*/first != PushStep::kDrop));
  std::vector<std::string> result;
  result.reserve(replies.size());
  for (PushReply& reply : replies) result.push_back(std::move(reply).value_or(""));
  return result;
}

StatusOr<std::vector<std::string>> Transaction::Run(PushStep step, const std::string& argument) {
  return Collect(step, PushStep::kPoll, argument);
}

StatusOr<int64_t> Transaction::NextVersion(StepContext& context) const {
  const PushTarget& target = request_.target;
  if (!target.base) RETURN_IF_ERROR(scene_.adapters.CheckName(target.adapter));
  const std::optional<int64_t> current =
      target.base ? context.base_version() : scene_.adapters.VersionOf(target.adapter);
  if (request_.if_version && request_.if_version != current) {
    const std::string what = target.base ? "the base weights are" : "adapter " + Quoted(target.adapter) + " is";
    return Unready("the push builds on version ", *request_.if_version, ", but ", what,
                   current ? absl::StrCat(" at version ", *current) : " not loaded");
  }
  if (request_.version) return *request_.version;
  if (current == std::numeric_limits<int64_t>::max()) return Invalid("no version follows ", *current, "; name one");
  return current.value_or(0) + 1;
}

Status Transaction::Open() {
  return scene_.engine.Call([this](StepContext& context) -> Status {
    const PushTarget& target = request_.target;
    if (target.base && context.weights_asleep())
      return Unready("the weights are asleep; wake the tag \"weights\" first");
    if (target.partial && context.generation_refused()) {
      return Unready("the engine has no whole set of weights; push all of them first");
    }
    RETURN_IF_ERROR(NextVersion(context).status());
    opened_ = true;
    if (target.base) scene_.balancer.Freeze();
    return Send(context, PushStep::kOpen, wire::Encode(target)).status();
  });
}

StatusOr<std::vector<DeclareReply>> Transaction::Check(std::vector<TensorSpec> specs, bool last) {
  tensors_ += std::ssize(specs);
  if (tensors_ > kMaxPushedTensors) return Invalid("a push has at most ", kMaxPushedTensors, " tensors");
  const bool repeated = tensors_ == 0 && !request_.target.same_tensors_as.empty();
  if (last && tensors_ == 0 && !repeated) return Invalid("the push has no tensors; was the iterator used up already?");
  const size_t known_deltas = deltas_.size();
  for (size_t i = 0; i < specs.size(); ++i) {
    RETURN_IF_ERROR(CheckSpec(specs[i]));
    bytes_ += specs[i].sent_bytes();
    if (bytes_ > kMaxPushedBytes) return absl::ResourceExhaustedError("the push is larger than any host holds");
    if (specs[i].delta) deltas_.push_back({batch_tensors_ + i, specs[i].name, specs[i].checksum});
  }
  if (deltas_.size() > known_deltas) {
    if (!request_.target.base || request_.target.in_place) return Invalid("only staged base weights take deltas");
    if (!request_.if_version) return Invalid("a delta needs if_version, the version that it builds on");
    RETURN_IF_ERROR(scene_.engine.Call([](StepContext& context) {
      return context.generation_refused() ? Unready("the engine has no weights for a delta to build on") : OkStatus();
    }));
  }

  const size_t first = std::exchange(batch_tensors_, batch_tensors_ + specs.size());
  ASSIGN_OR_RETURN(const auto answers, Run(PushStep::kDeclare, wire::Encode(DeclareOrder{std::move(specs), last})));
  std::vector<DeclareReply> replies;
  replies.reserve(answers.size());
  for (const std::string& answer : answers) replies.push_back(wire::Decode<DeclareReply>(answer));
  if (repeated) tensors_ = std::ssize(replies[0].needs.needed);
  // A tensor that the model skips has no checksum to verify.
  std::erase_if(deltas_, [&](const PendingDelta& delta) {
    return delta.index >= first && replies[0].needs.stored_dtypes[delta.index - first].empty();
  });
  return replies;
}

StatusOr<Declared> Transaction::Declare(std::vector<TensorSpec> specs, bool last) {
  Declared declared{.first_tensor = tensors_};
  ASSIGN_OR_RETURN(std::vector<DeclareReply> replies, Check(std::move(specs), last));
  const size_t count = replies[0].needs.needed.size();

  const std::vector<int> hosts = HostNumbers(scene_.host_leaders);
  std::vector<ReserveOrder> orders(std::ranges::max(hosts) + 1, {.needed = std::vector<uint8_t>(count)});
  for (size_t rank = 0; rank < replies.size(); ++rank) {
    ReserveOrder& order = orders[hosts[rank]];
    order.host_bytes += replies[rank].host_bytes;
    for (size_t i = 0; i < count; ++i) order.needed[i] |= replies[rank].needs.needed[i];
  }
  ASSIGN_OR_RETURN(const auto layouts, Run(PushStep::kReserve, wire::Encode(orders)));
  declared.hosts = FromHosts<HostLayout>(layouts, scene_.host_leaders);
  declared.stored_dtypes = std::move(replies[0].needs.stored_dtypes);
  return declared;
}

StatusOr<double> Transaction::IdleSeconds() {
  ASSIGN_OR_RETURN(const auto replies, Run(PushStep::kIdle));
  return std::ranges::min(FromHosts<double>(replies, scene_.host_leaders));
}

Status Transaction::Drain() {
  return WaitUntil([this](StepContext& context) -> StatusOr<bool> {
    if (!std::exchange(holding_admission_, true)) context.HoldAdmission(true);
    if (!context.stepping()) context.Settle();
    if (context.drained()) return true;
    if (context.stepping()) return false;
    if (context.generation_refused()) {
      return Unready("running requests cannot finish, since their weights are gone; choose another policy");
    }
    return Unready("running requests cannot finish while the engine stands still; resume or wake it, or choose ",
                   "another policy");
  });
}

Status Transaction::Stage() {
  const Clock::time_point start = Clock::now();
  ASSIGN_OR_RETURN(const auto sealed, Run(PushStep::kSeal));
  if (request_.target.in_place && !suspended_) {
    if (request_.running == RunningPolicy::kFinish) RETURN_IF_ERROR(Drain());
    RETURN_IF_ERROR(WaitUntil([this](StepContext& context) {
      context.SuspendSteps(true);
      return suspended_ = damaging_ = true;
    }));
  }
  const auto layouts = FromHosts<HostLayout>(sealed, scene_.host_leaders);
  ASSIGN_OR_RETURN(const auto replies, Run(PushStep::kStage, wire::Encode(layouts)));

  std::vector<uint64_t> sums(std::exchange(batch_tensors_, 0));
  for (size_t rank = 0; rank < replies.size() && !deltas_.empty(); ++rank) {
    const auto parts = wire::Decode<std::vector<uint64_t>>(replies[rank]);
    for (size_t i = 0; i < sums.size(); ++i) sums[i] += parts[i];
  }
  for (const PendingDelta& delta : std::exchange(deltas_, {})) {
    if (sums[delta.index] == delta.checksum) continue;
    return absl::DataLossError(absl::StrCat("with its delta, ", Quoted(delta.name),
                                            " does not match its checksum: the ",
                                            "delta builds on other values than the engine has; send the whole tensor"));
  }
  staging_seconds_ += SecondsSince(start);
  return OkStatus();
}

Status Transaction::Flush() {
  if (!request_.target.base) return Invalid("an adapter is checked as a whole, so it cannot be flushed");
  return Stage();
}

// Has the adapter in a slot before the switch, if one is idle, so that no request waits for it.
Status Transaction::LoadAdapter() {
  return WaitUntil([this](StepContext& context) -> StatusOr<bool> {
    if (adapter_id_ == 0) {
      RETURN_IF_ERROR(NextVersion(context).status());
      const uint64_t id = scene_.adapters.NewId();
      RETURN_IF_ERROR(Send(context, PushStep::kKeep, wire::Encode(id)).status());
      scene_.adapters.Adopt(adapter_id_ = id);
    }
    return context.weights_asleep() || !scene_.adapters.Loading(adapter_id_);
  });
}

Status Transaction::SwitchBase(StepContext& context, int64_t version) {
  damaging_ = true;
  Status applied = Send(context, PushStep::kApply).status();
  if (!applied.ok()) {
    context.RefuseGeneration("a push failed on the device; push all weights again");
    return applied;
  }
  damaging_ = false;
  context.BaseChanged(version, request_.running);
  if (context.generation_refused()) context.AllowGeneration();
  return OkStatus();
}

StatusOr<Committed> Transaction::Commit(const std::function<void()>& switched) {
  const PushTarget& target = request_.target;
  if (target.base || tensors_ == 0) RETURN_IF_ERROR(Check({}, /*last=*/true).status());
  RETURN_IF_ERROR(Stage());
  if (!target.base) RETURN_IF_ERROR(LoadAdapter());
  if (target.base && request_.running == RunningPolicy::kFinish) RETURN_IF_ERROR(Drain());

  Committed committed{.staging_seconds = staging_seconds_};
  RETURN_IF_ERROR(WaitUntil([&](StepContext& context) -> StatusOr<bool> {
    const Clock::time_point start = Clock::now();
    ASSIGN_OR_RETURN(committed.version, NextVersion(context));
    if (target.base) {
      RETURN_IF_ERROR(SwitchBase(context, committed.version));
    } else {
      RETURN_IF_ERROR(scene_.adapters.Commit(target.adapter, adapter_id_, committed.version));
      context.AdapterChanged(target.adapter, request_.running);
    }
    switched();
    committed.switch_seconds = SecondsSince(start);
    return true;
  }));
  return committed;
}

Status Transaction::Close(const Status& failure) {
  if (!opened_) return failure;
  // These fail only once the engine has stopped, and then nothing is left to undo.
  Collect(PushStep::kDrop, PushStep::kDrop, "").IgnoreError();
  scene_.engine
      .Call([&](StepContext& context) {
        if (damaging_) {
          context.RefuseGeneration(absl::StrCat("the weights are half written, since a push failed (",
                                                failure.message(), "); push all of them again"));
        }
        if (suspended_) context.SuspendSteps(false);
        if (holding_admission_) context.HoldAdmission(false);
        if (adapter_id_ != 0) scene_.adapters.Release(adapter_id_);
        if (request_.target.base) scene_.balancer.Thaw();
        return OkStatus();
      })
      .IgnoreError();
  if (!damaging_) return failure;
  return {failure.code(),
          absl::StrCat(failure.message(), "; the engine will not generate until a whole push succeeds")};
}

}  // namespace moiety
