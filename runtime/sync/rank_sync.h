// Every rank's half of weight sync. It holds the open pushes, and hands each command of commands.h to the push's
// HostStaging or DeviceInbox, and to its BaseStage or AdapterStage.
#pragma once

#include <cstdint>
#include <future>
#include <list>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "core/status.h"
#include "runtime/sync/adapter_stage.h"
#include "runtime/sync/commands.h"
#include "runtime/sync/staging_pool.h"

namespace moiety {

class RankSync {
 public:
  // Not collective. Create it before the worker leads or follows. Destroy it after that ends, and before the store.
  RankSync(Worker& worker, AdapterStore& adapters);
  RankSync(const RankSync&) = delete;
  RankSync& operator=(const RankSync&) = delete;
  ~RankSync();

  // For any thread of a host's first rank.
  StatusOr<std::shared_ptr<Inbox>> FindInbox(const std::string& id) const;

  Worker& worker() const { return worker_; }
  // The threads with which a host's first rank may copy from a sender's memory, on behalf of the whole host.
  int handover_threads() const { return handover_threads_; }

 private:
  struct Push;

  void AddCommands();
  // Null if the push is not open.
  std::shared_ptr<Push> Find(const std::string& id) const;
  Push& Get(const std::string& id) const;

  Status Open(const std::string& id, const OpenOrder& order);
  static StatusOr<DeclareReply> Declare(Push& push, DeclareOrder order);
  StatusOr<std::optional<HostLayout>> Reserve(Push& push, const ReserveOrder& order) const;
  static StatusOr<std::optional<HostLayout>> Seal(Push& push);
  StatusOr<StageReply> StageBase(Push& push, const HostLayout& layout) const;
  StatusOr<StageReply> Stage(Push& push, const HostLayout& layout) const;
  StatusOr<AdapterSummary> Keep(const std::string& id, const KeepOrder& order);
  void Close(const std::string& id);

  Worker& worker_;
  AdapterStore& adapters_;
  int host_;  // See HostNumbers.
  int threads_;
  int handover_threads_;
  StagingPool pool_;
  RecentTensorLists recent_lists_;

  mutable std::mutex mutex_;  // Guards the rest.
  std::map<std::string, std::shared_ptr<Push>> pushes_;
  std::list<std::future<void>> freeing_;  // Closed pushes whose memory is being given back.
};

}  // namespace moiety
