// The coordinator keeps track of pushes on rank 0: which are open, whether their senders are alive, and how they ended.
#pragma once

#include <chrono>
#include <condition_variable>
#include <cstdint>
#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <thread>
#include <vector>

#include "runtime/sync/transaction.h"

namespace moiety {

class Worker;

struct PushSender {
  std::string address;
  bool holds = false;  // It will send heartbeats, as holder 0.
};

// An open push, as the engine's status lists it.
struct PushListing {
  std::string id;
  std::string adapter;  // Empty for base weights.
  bool in_place = false;
  std::string sender;
  double age_seconds = 0;
};

struct Begun {
  std::string id;  // Empty after a dry run.
  Declared declared;
};

// Calls come from any thread but the step thread. Pushes to one target may be open together: the first to commit ends
// the others. An error ends its push.
class PushCoordinator {
 public:
  // On the main thread before Engine::Run. Destroy it after Run has returned and the last call has ended.
  PushCoordinator(Worker& worker, Engine& engine, AdapterRegistry& adapters, Balancer& balancer);

  // Before the first push: for each rank, where its host's leader serves Staging.
  void SetAddresses(const std::vector<std::string>& by_rank);
  // One per host. The first is empty, since a client reaches rank 0 at the address that it has already.
  const std::vector<std::string>& addresses() const { return addresses_; }
  // Set before the first push. The observer is called once when each push ends, on any thread, but not for dry runs.
  using Observer = std::function<void(const PushRequest&, const StatusOr<Committed>&)>;
  void SetObserver(Observer observer) { observer_ = std::move(observer); }
  const PushContext& context() const { return context_; }

  StatusOr<Begun> Begin(PushRequest request, const PushSender& sender, std::vector<TensorSpec> specs,
                        bool more_tensors);
  // If `specs` could not be read, that error ends the push like any other.
  StatusOr<Declared> Declare(const std::string& id, StatusOr<std::vector<TensorSpec>> specs,
                             const BatchOptions& options);
  Status Flush(const std::string& id);
  StatusOr<Committed> Commit(const std::string& id);
  // Returns once the push has ended. It is an error if it has been committed.
  Status Abort(const std::string& id);

  // Notes that a process which holds the push is alive. From now on the push ends if that process falls silent.
  // If the push has failed, this returns why.
  Status Heartbeat(const std::string& id, uint32_t holder);
  // A sender has gone: ends the push, unless it has switched already. Returns OK if it was committed, or else why not.
  Status Abandon(const std::string& id);

  std::vector<PushListing> List() const;

 private:
  using Clock = std::chrono::steady_clock;

  struct Entry {
    Entry(const PushContext& context, PushRequest request) : push(context, std::move(request)) {}

    std::mutex turn;  // Held for a whole call, and guards the next four.
    Transaction push;
    bool ended = false;
    StatusOr<Committed> outcome;
    Clock::time_point last_call = Clock::now();

    // These need the coordinator's mutex instead.
    std::string sender;
    Clock::time_point begun = Clock::now();
    std::map<uint32_t, Clock::time_point> heartbeats_due;  // By holder.
  };

  StatusOr<std::shared_ptr<Entry>> Admit(PushRequest request, const std::string& sender);
  StatusOr<std::shared_ptr<Entry>> Find(const std::string& id);
  Status WithTurn(Entry& entry, const std::function<Status(Transaction&)>& work);
  void End(Entry& entry, StatusOr<Committed> outcome);
  Status Interrupt(Entry& entry, const Status& cause);
  void CancelRivals(const Transaction& winner);
  void Watch(const std::stop_token& stop);
  void EndIfDeserted(Entry& entry);
  bool MissedHeartbeat(const Entry& entry) const;

  const PushContext context_;
  std::vector<std::string> addresses_;
  Observer observer_;

  mutable std::mutex mutex_;  // Never held while waiting for the step thread, which takes it too.
  std::condition_variable_any opened_;
  std::map<std::string, std::shared_ptr<Entry>> open_;
  std::map<std::string, StatusOr<Committed>> ended_;
  std::deque<std::string> ended_order_;
  std::jthread watcher_;
};

}  // namespace moiety
