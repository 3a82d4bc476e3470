// Every rank's half of weight sync: the open pushes, and the command that drives them.
#pragma once

#include <cstddef>
#include <deque>
#include <future>
#include <list>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "core/status.h"

namespace moiety {

class AdapterStore;
class Inbox;
class StagingPool;
class Worker;
struct DeclareOrder;
struct HostLayout;
struct PushCommand;
struct TensorSpec;

class RankSync {
 public:
  // Before the worker leads or follows; not collective. Destroy it after that ends, and before the store.
  RankSync(Worker& worker, AdapterStore& adapters);
  RankSync(const RankSync&) = delete;
  RankSync& operator=(const RankSync&) = delete;
  ~RankSync();

  // Any thread of a host's leader.
  StatusOr<std::shared_ptr<Inbox>> FindInbox(const std::string& id) const;

  Worker& worker() const { return worker_; }
  // For copying what a sender hands over, which the leader does for its whole host.
  int handover_threads() const { return handover_threads_; }

 private:
  struct Push;
  using Specs = std::shared_ptr<const std::vector<TensorSpec>>;
  using Reply = StatusOr<std::optional<std::string>>;

  // On the main thread.
  Reply Handle(const PushCommand& command);
  Status Open(const PushCommand& command);
  Status Keep(Push& push, const PushCommand& command);
  Status Apply(Push& push);
  // Live weights are half written from now until an Apply succeeds.
  void Tear(const Push& push);
  Reply Start(Push& push, const PushCommand& command);
  Reply Drop(const std::string& id);

  // On a job's thread.
  StatusOr<std::string> RunJob(Push& push, const PushCommand& command);
  StatusOr<std::string> Declare(Push& push, const std::string& argument);
  StatusOr<std::string> DeclareAdapter(Push& push, DeclareOrder order);
  StatusOr<std::string> Reserve(Push& push, const std::string& argument);
  StatusOr<std::shared_ptr<const std::byte>> Map(Push& push, const HostLayout& layout);
  StatusOr<std::string> Stage(Push& push, const std::string& argument);

  Worker& worker_;
  AdapterStore& adapters_;
  int host_;
  int threads_;
  int handover_threads_;
  std::unique_ptr<StagingPool> pool_;
  mutable std::mutex mutex_;  // The main thread changes `pushes_` under it, and others read.
  std::map<std::string, std::shared_ptr<Push>> pushes_;
  std::deque<std::pair<std::string, Specs>> kept_specs_;  // By push id, for the main thread.
  std::list<std::future<void>> freeing_;
  bool head_torn_ = false;  // The draft head is among the half-written weights.
};

}  // namespace moiety
