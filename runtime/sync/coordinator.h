// Rank 0's half of weight sync: which pushes are open, who may act on them, and how they ended.
#pragma once

#include <chrono>
#include <condition_variable>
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
  // One per host, the first empty: a client knows best how it reaches rank 0.
  const std::vector<std::string>& addresses() const { return addresses_; }
  // Before the first push: hears how each push ends, once, on any thread. Dry runs are not pushes.
  using Observer = std::function<void(const PushRequest&, const StatusOr<Committed>&)>;
  void SetObserver(Observer observer) { observer_ = std::move(observer); }
  const PushContext& context() const { return context_; }

  StatusOr<Begun> Begin(PushRequest request, std::vector<TensorSpec> specs, bool more_tensors);
  // If `specs` could not be read, that error ends the push like any other.
  StatusOr<Declared> Declare(const std::string& id, StatusOr<std::vector<TensorSpec>> specs);
  Status Flush(const std::string& id);
  StatusOr<Committed> Commit(const std::string& id);
  Status Abort(const std::string& id);

 private:
  using Clock = std::chrono::steady_clock;

  struct Entry {
    Entry(const PushContext& context, PushRequest request) : push(context, std::move(request)) {}

    std::mutex turn;  // Held for a whole call, and guards the rest.
    Transaction push;
    bool ended = false;
    StatusOr<Committed> outcome;
    Clock::time_point last_call = Clock::now();
  };

  StatusOr<std::shared_ptr<Entry>> Admit(PushRequest request);
  StatusOr<std::shared_ptr<Entry>> Find(const std::string& id);
  Status WithTurn(Entry& entry, const std::function<Status(Transaction&)>& work);
  void End(Entry& entry, StatusOr<Committed> outcome);
  void CancelRivals(const Transaction& winner);
  void Watch(const std::stop_token& stop);

  const PushContext context_;
  std::vector<std::string> addresses_;
  Observer observer_;

  std::mutex mutex_;  // Never held while waiting for the step thread, which takes it too.
  std::condition_variable_any opened_;
  std::map<std::string, std::shared_ptr<Entry>> open_;
  std::map<std::string, StatusOr<Committed>> ended_;
  std::deque<std::string> ended_order_;
  std::jthread watcher_;
};

}  // namespace moiety
