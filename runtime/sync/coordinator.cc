#include "runtime/sync/coordinator.h"

#include <algorithm>

#include "core/log.h"
#include "core/text.h"
#include "runtime/engine/engine.h"
#include "runtime/worker/worker.h"

namespace moiety {
namespace {

constexpr size_t kMaxOpenPushes = 64;
constexpr size_t kRememberedPushes = 1024;
constexpr size_t kMaxConfigBytes = 16 << 20;
constexpr double kMaxIdleTimeout = 24 * 3600;
constexpr std::chrono::milliseconds kWatchPeriod{250};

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

StatusOr<std::shared_ptr<PushCoordinator::Entry>> PushCoordinator::Admit(PushRequest request) {
  RETURN_IF_ERROR(CheckRequest(request));
  const std::lock_guard lock(mutex_);
  if (open_.size() >= kMaxOpenPushes) {
    return absl::ResourceExhaustedError(absl::StrCat(kMaxOpenPushes, " pushes are open; commit or abort one first"));
  }
  for (const auto& [id, other] : open_) {
    const PushTarget& open = other->push.request().target;
    if (open.base && request.target.base && (open.in_place || request.target.in_place)) {
      return absl::AbortedError("a push in place needs the base weights to itself, and another call is using them");
    }
  }
  auto entry = std::make_shared<Entry>(context_, std::move(request));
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

// The caller has the turn.
void PushCoordinator::End(Entry& entry, StatusOr<Committed> outcome) {
  if (const Status failure = entry.push.Close(outcome.status()); !failure.ok()) outcome = failure;
  entry.ended = true;
  entry.outcome = std::move(outcome);
  if (observer_ && !entry.push.request().read_only) observer_(entry.push.request(), entry.outcome);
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

StatusOr<Begun> PushCoordinator::Begin(PushRequest request, std::vector<TensorSpec> specs, bool more_tensors) {
  ASSIGN_OR_RETURN(const std::shared_ptr<Entry> entry, Admit(std::move(request)));
  Begun begun;
  RETURN_IF_ERROR(WithTurn(*entry, [&](Transaction& push) -> Status {
    RETURN_IF_ERROR(push.Open());
    if (push.request().read_only) {
      RETURN_IF_ERROR(push.Check(std::move(specs), !more_tensors).status());
      End(*entry, Committed{});
      return OkStatus();
    }
    ASSIGN_OR_RETURN(begun.declared, push.Declare(std::move(specs), !more_tensors));
    begun.id = push.id();
    return OkStatus();
  }));
  return begun;
}

StatusOr<Declared> PushCoordinator::Declare(const std::string& id, StatusOr<std::vector<TensorSpec>> specs) {
  ASSIGN_OR_RETURN(const std::shared_ptr<Entry> entry, Find(id));
  StatusOr<Declared> declared;
  RETURN_IF_ERROR(WithTurn(*entry, [&](Transaction& push) {
    if (!specs.ok()) return specs.status();
    declared = push.Declare(*std::move(specs), /*last=*/false);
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

Status PushCoordinator::Abort(const std::string& id) {
  ASSIGN_OR_RETURN(const std::shared_ptr<Entry> entry, Find(id));
  const Status aborted = absl::AbortedError("the push was aborted");  // The Python client knows these words.
  std::unique_lock turn(entry->turn, std::try_to_lock);
  if (!turn) {
    entry->push.Cancel(aborted);
    turn.lock();
  }
  if (!entry->ended) {
    // If a chunk was refused, that is the cause to remember.
    Status cause = entry->push.IdleSeconds().status();
    cause.Update(aborted);
    End(*entry, cause);
  }
  return entry->outcome.ok() ? AlreadyCommitted() : OkStatus();
}

void PushCoordinator::CancelRivals(const Transaction& winner) {
  const PushTarget& target = winner.request().target;
  const std::string what = target.base ? "the base weights" : "adapter " + Quoted(target.adapter);
  const std::lock_guard lock(mutex_);
  for (const auto& [id, other] : open_) {
    const PushTarget& rival = other->push.request().target;
    if (id != winner.id() && rival.base == target.base && rival.adapter == target.adapter) {
      other->push.Cancel(absl::AbortedError(absl::StrCat("another push to ", what, " was committed first")));
    }
  }
}

// Ends the pushes that nobody is acting on: those that lost a race, met a bad chunk or fell silent.
void PushCoordinator::Watch(const std::stop_token& stop) {
  std::unique_lock lock(mutex_);
  while (opened_.wait(lock, stop, [this] { return !open_.empty(); }) && !stop.stop_requested()) {
    opened_.wait_for(lock, stop, kWatchPeriod, [] { return false; });
    const auto entries = open_;
    lock.unlock();
    for (const auto& [id, entry] : entries) {
      const std::unique_lock turn(entry->turn, std::try_to_lock);
      if (!turn || entry->ended || !entry->push.opened()) continue;
      const StatusOr<double> since_chunk = entry->push.IdleSeconds();
      const double since_call = std::chrono::duration<double>(Clock::now() - entry->last_call).count();
      const double timeout = entry->push.request().idle_timeout;
      if (since_chunk.ok() && std::min(*since_chunk, since_call) < timeout) continue;
      Status cause = since_chunk.status();
      cause.Update(absl::DeadlineExceededError(absl::StrCat("the push expired after ", timeout, " idle seconds")));
      LogWarning("a push has been dropped: ", cause.message());
      End(*entry, cause);
    }
    lock.lock();
  }
}

}  // namespace moiety
