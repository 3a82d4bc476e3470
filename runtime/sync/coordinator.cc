#include "runtime/sync/coordinator.h"

#include <algorithm>

#include "core/log.h"
#include "core/stopwatch.h"
#include "core/text.h"
#include "runtime/engine/engine.h"
#include "runtime/sync/error_reason.h"
#include "runtime/worker/worker.h"

namespace moiety {
namespace {

constexpr size_t kMaxOpenPushes = 64;
constexpr size_t kRememberedPushes = 1024;
constexpr size_t kMaxConfigBytes = 16 << 20;
constexpr double kMaxIdleTimeout = 24 * 3600;
constexpr std::chrono::milliseconds kWatchPeriod{250};
constexpr std::chrono::seconds kFirstHeartbeatWait{10};

// A process that dies closes its connection, which ends its push at once. Silence means that it is frozen or cut off,
// but a healthy Python trainer too is silent while a library call holds the interpreter's lock.
std::chrono::milliseconds LongestSilence(const PushRequest& request) {
  return std::chrono::milliseconds(static_cast<int64_t>(1000 * std::max(request.idle_timeout / 4, 5.0)));
}

Status AlreadyCommitted() { return absl::FailedPreconditionError("the push has been committed"); }

Status CheckRequest(const PushRequest& request) {
  if (request.target.config.size() > kMaxConfigBytes) {
    return Invalid("an adapter's config has at most ", BytesText(kMaxConfigBytes));
  }
  if (request.version.value_or(0) < 0) return Invalid("a version cannot be negative");
  if (request.idle_timeout > 0 && request.idle_timeout <= kMaxIdleTimeout) return OkStatus();
  return Invalid("the idle timeout must be above 0 and at most ", kMaxIdleTimeout, " seconds");
}

}  // namespace

PushCoordinator::PushCoordinator(Worker& worker, Engine& engine, AdapterRegistry& adapters, Balancer& balancer)
    : context_{engine, adapters, balancer, worker.parameters(), worker.world().host_leaders()},
      watcher_([this](const std::stop_token& stop) { Watch(stop); }) {
  engine.AddSleepGuard([this] {
    const std::lock_guard lock(mutex_);
    const auto base = [](const auto& open) { return open.second->push.request().target.base; };
    if (std::ranges::none_of(open_, base)) return OkStatus();
    return absl::FailedPreconditionError("the base weights are being pushed; wait for that, or abort the push");
  });
}

void PushCoordinator::SetAddresses(const std::vector<std::string>& by_rank) {
  addresses_ = {""};
  for (int rank = 1; rank < std::ssize(by_rank); ++rank) {
    if (context_.host_leaders[rank] == rank) addresses_.push_back(by_rank[rank]);
  }
}

StatusOr<std::shared_ptr<PushCoordinator::Entry>> PushCoordinator::Admit(PushRequest request,
                                                                         const std::string& sender) {
  RETURN_IF_ERROR(CheckRequest(request));
  // Discarded weights need no staged copy, as long as no other push writes to them.
  request.alone = request.target.base && (request.target.in_place || !context_.engine.status().base.whole);
  const std::lock_guard lock(mutex_);
  if (open_.size() >= kMaxOpenPushes) {
    return absl::ResourceExhaustedError(absl::StrCat(kMaxOpenPushes, " pushes are open; commit or abort one first"));
  }
  for (const auto& [id, other] : open_) {
    const PushRequest& open = other->push.request();
    if (!open.target.base || !request.target.base) continue;
    if (open.alone || request.target.in_place) {
      return absl::AbortedError(
          "a push in place needs the base weights to itself, as does one into discarded weights, and another push of "
          "them is open; the engine's status lists it");
    }
    request.alone = false;
  }
  auto entry = std::make_shared<Entry>(context_, std::move(request));
  entry->sender = sender;
  open_[entry->push.id()] = entry;
  opened_.notify_one();
  return entry;
}

StatusOr<std::shared_ptr<PushCoordinator::Entry>> PushCoordinator::Find(const std::string& id) {
  const std::lock_guard lock(mutex_);
  if (const auto open = open_.find(id); open != open_.end()) return open->second;
  const auto ended = ended_.find(id);
  if (ended == ended_.end()) {
    return absl::NotFoundError(absl::StrCat("no push has the id ", Quoted(id), ", or it ended long ago"));
  }
  auto entry = std::make_shared<Entry>(context_, PushRequest{});
  entry->ended = true;
  entry->outcome = ended->second;
  return entry;
}

// The caller holds `entry.turn`.
void PushCoordinator::End(Entry& entry, StatusOr<Committed> outcome) {
  if (const Status failure = entry.push.Close(outcome.status()); !failure.ok()) outcome = failure;
  entry.ended = true;
  entry.outcome = std::move(outcome);
  if (observer_ && !entry.push.request().dry_run) observer_(entry.push.request(), entry.outcome);
  const std::lock_guard lock(mutex_);
  open_.erase(entry.push.id());
  ended_[entry.push.id()] = entry.outcome;
  ended_order_.push_back(entry.push.id());
  if (ended_order_.size() > kRememberedPushes) {
    ended_.erase(ended_order_.front());
    ended_order_.pop_front();
  }
}

Status PushCoordinator::WithTurn(Entry& entry, const std::function<Status(Transaction&)>& work) {
  const std::lock_guard turn(entry.turn);
  if (!entry.ended) {
    Status status = work(entry.push);
    entry.last_call = Clock::now();
    if (status.ok()) return status;
    End(entry, status);
  }
  return entry.outcome.ok() ? AlreadyCommitted() : entry.outcome.status();
}

StatusOr<Begun> PushCoordinator::Begin(PushRequest request, const PushSender& sender, std::vector<TensorSpec> specs,
                                       bool more_tensors) {
  ASSIGN_OR_RETURN(const std::shared_ptr<Entry> entry, Admit(std::move(request), sender.address));
  Begun begun;
  RETURN_IF_ERROR(WithTurn(*entry, [&](Transaction& push) -> Status {
    RETURN_IF_ERROR(push.Open());
    if (push.request().dry_run) {
      RETURN_IF_ERROR(push.Check(std::move(specs), !more_tensors).status());
      End(*entry, Committed{});
      return OkStatus();
    }
    ASSIGN_OR_RETURN(begun.declared, push.Declare(std::move(specs), {.last = !more_tensors}));
    begun.id = push.id();
    const std::lock_guard lock(mutex_);
    if (sender.holds) entry->heartbeats_due[0] = Clock::now() + kFirstHeartbeatWait;
    return OkStatus();
  }));
  return begun;
}

StatusOr<Declared> PushCoordinator::Declare(const std::string& id, StatusOr<std::vector<TensorSpec>> specs,
                                            const BatchOptions& options) {
  ASSIGN_OR_RETURN(const std::shared_ptr<Entry> entry, Find(id));
  StatusOr<Declared> declared;
  RETURN_IF_ERROR(WithTurn(*entry, [&](Transaction& push) {
    if (!specs.ok()) return specs.status();
    declared = push.Declare(*std::move(specs), options);
    return declared.status();
  }));
  return declared;
}

Status PushCoordinator::Flush(const std::string& id) {
  ASSIGN_OR_RETURN(const std::shared_ptr<Entry> entry, Find(id));
  return WithTurn(*entry, &Transaction::Flush);
}

StatusOr<Committed> PushCoordinator::Commit(const std::string& id) {
  ASSIGN_OR_RETURN(const std::shared_ptr<Entry> entry, Find(id));
  const std::lock_guard turn(entry->turn);
  if (!entry->ended) End(*entry, entry->push.Commit([&] { CancelRivals(entry->push); }));
  return entry->outcome;
}

// Ends the push, breaking off any call that is acting on it. Returns its outcome, which is OK after a commit.
Status PushCoordinator::Interrupt(Entry& entry, const Status& cause) {
  std::unique_lock turn(entry.turn, std::try_to_lock);
  if (!turn) {
    entry.push.Cancel(cause);
    turn.lock();
  }
  if (!entry.ended) {
    // If a chunk was refused before, that is the cause to remember.
    Status first = entry.push.opened() ? entry.push.IdleSeconds().status() : OkStatus();
    first.Update(cause);
    End(entry, first);
  }
  return entry.outcome.status();
}

Status PushCoordinator::Abort(const std::string& id) {
  ASSIGN_OR_RETURN(const std::shared_ptr<Entry> entry, Find(id));
  const Status outcome =
      Interrupt(*entry, WithReason(absl::AbortedError("the push was aborted"), reason::kPushAborted));
  return outcome.ok() ? AlreadyCommitted() : OkStatus();
}

Status PushCoordinator::Abandon(const std::string& id) {
  ASSIGN_OR_RETURN(const std::shared_ptr<Entry> entry, Find(id));
  return Interrupt(*entry, WithReason(absl::AbortedError("a sender went away before the commit"), reason::kSenderGone));
}

Status PushCoordinator::Heartbeat(const std::string& id, uint32_t holder) {
  {
    const std::lock_guard lock(mutex_);
    if (const auto open = open_.find(id); open != open_.end()) {
      open->second->heartbeats_due[holder] = Clock::now() + LongestSilence(open->second->push.request());
      return OkStatus();
    }
  }
  ASSIGN_OR_RETURN(const std::shared_ptr<Entry> ended, Find(id));
  return ended->outcome.status();
}

std::vector<PushListing> PushCoordinator::List() const {
  std::vector<PushListing> listings;
  const std::lock_guard lock(mutex_);
  for (const auto& [id, entry] : open_) {
    const PushRequest& request = entry->push.request();
    if (request.dry_run) continue;
    listings.push_back(
        {id, request.target.adapter, request.target.in_place, entry->sender, SecondsSince(entry->begun)});
  }
  std::ranges::sort(listings, std::greater(), &PushListing::age_seconds);
  return listings;
}

void PushCoordinator::CancelRivals(const Transaction& winner) {
  const PushTarget& target = winner.request().target;
  const std::string what = target.base ? "the base weights" : "adapter " + Quoted(target.adapter);
  const std::lock_guard lock(mutex_);
  for (const auto& [id, other] : open_) {
    const PushTarget& rival = other->push.request().target;
    if (id != winner.id() && rival.base == target.base && rival.adapter == target.adapter) {
      const Status lost = absl::AbortedError(absl::StrCat("another push to ", what, " was committed first"));
      other->push.Cancel(WithReason(lost, reason::kPushSuperseded));
    }
  }
}

bool PushCoordinator::MissedHeartbeat(const Entry& entry) const {
  const std::lock_guard lock(mutex_);
  return std::ranges::any_of(entry.heartbeats_due, [now = Clock::now()](const auto& due) { return due.second < now; });
}

// Ends a push that no call is going to end: it lost a race, met a bad chunk, lost a holder or stayed idle too long.
void PushCoordinator::EndIfDeserted(Entry& entry) {
  if (MissedHeartbeat(entry)) {
    const Status silent = absl::AbortedError(
        "a sender fell silent; if it was only busy, give the push a longer idle timeout, of which it may be silent "
        "for a quarter");
    entry.push.Cancel(WithReason(silent, reason::kSenderGone));
  }
  const std::unique_lock turn(entry.turn, std::try_to_lock);
  if (!turn || entry.ended || !entry.push.opened()) return;
  const StatusOr<double> since_chunk = entry.push.IdleSeconds();
  const double timeout = entry.push.request().idle_timeout;
  if (since_chunk.ok() && std::min(*since_chunk, SecondsSince(entry.last_call)) < timeout) return;
  Status cause = since_chunk.status();
  const Status expired = absl::DeadlineExceededError(absl::StrCat("the push expired after ", timeout, " idle seconds"));
  cause.Update(WithReason(expired, reason::kPushExpired));
  LogWarning("a push has been dropped: ", cause.message());
  End(entry, cause);
}

void PushCoordinator::Watch(const std::stop_token& stop) {
  std::unique_lock lock(mutex_);
  while (opened_.wait(lock, stop, [this] { return !open_.empty(); }) && !stop.stop_requested()) {
    opened_.wait_for(lock, stop, kWatchPeriod, [] { return false; });
    const auto entries = open_;
    lock.unlock();
    for (const auto& [id, entry] : entries) EndIfDeserted(*entry);
    lock.lock();
  }
}

}  // namespace moiety
