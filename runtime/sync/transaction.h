// One push, as rank 0 drives it through the ranks: open, declare, stage, switch and close.
//
// The work runs in background commands. An adapter's push needs the step thread twice, to take an idle adapter slot and
// for the switch. A push of base weights needs it to stop expert moves, for the switch, and to let them go on.
#pragma once

#include <atomic>
#include <cstdint>
#include <functional>
#include <future>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "runtime/engine/step_context.h"
#include "runtime/sync/commands.h"
#include "runtime/sync/inbox.h"
#include "runtime/sync/push_context.h"

namespace moiety {

struct PushRequest {
  PushTarget target;
  std::optional<int64_t> version;
  std::optional<int64_t> if_version;   // Refuse unless this is the version being replaced.
  std::optional<uint64_t> if_base_id;  // Refuse unless the base weights have this id.
  RunningPolicy running = RunningPolicy::kFinish;
  double idle_timeout = 120;
  bool dry_run = false;
  bool alone = false;  // No other push of base weights is open, and none will be admitted while this one is.
};

// What a sender says about the tensors that it declares.
struct BatchOptions {
  bool last = false;       // No more follow.
  bool flush = false;      // Those declared before have arrived. They are staged while these are uploaded.
  bool on_device = false;  // They come from a GPU, so they should not pass through host memory.
};

// Where the sender is to put the tensors that it has just declared.
struct Declared {
  int64_t first_tensor = 0;  // The number of the first of them, within the push.
  std::vector<HostLayout> hosts;
  std::vector<std::string> stored_dtypes;
};

struct Committed {
  int64_t version = 0;
  uint64_t commit_id = 0;  // The id of the adapter version, or of the base weights.
  uint64_t base_id = 0;
  QuantisationCounts quantised;
  int64_t device_bytes = 0;  // Of the tensors that no host staged in its own memory.
  double staging_seconds = 0;
  double switch_seconds = 0;
};

// Calls come from one thread at a time, which is not the step thread. After an error, only Close may follow.
class Transaction {
 public:
  Transaction(const PushContext& context, PushRequest request);

  const std::string& id() const { return id_; }
  const PushRequest& request() const { return request_; }
  bool opened() const { return opened_; }

  Status Open();
  // Checks the names, types and shapes of more tensors, without making room for them. `last` says that none follow.
  StatusOr<std::vector<DeclareReply>> Check(std::vector<TensorSpec> specs, bool last);
  // Checks more tensors, and makes room for their bytes on every host that needs them.
  StatusOr<Declared> Declare(std::vector<TensorSpec> specs, const BatchOptions& options);
  // Stages the base weights that have been uploaded so far, which frees the memory that they arrived in.
  Status Flush();
  // Stages the rest and switches to the new version. `switched` runs on the step thread, right after the switch.
  StatusOr<Committed> Commit(const std::function<void()>& switched);
  // The seconds since a chunk last reached any host, or the error that a chunk met.
  StatusOr<double> IdleSeconds();
  // Frees everything and lets the engine go on. `failure` is OK after a commit. Returns what to tell the sender.
  Status Close(const Status& failure);

  // Any thread may call these, and they do not wait. After Cancel, the call under way or else the next one fails with
  // `cause`, unless the switch has already happened.
  void Cancel(const Status& cause);
  Status cancelled() const;

 private:
  // A delta whose checksum is to be verified when its batch has been staged.
  struct PendingDelta {
    size_t index = 0;  // Within the batch.
    std::string name;
    uint64_t checksum = 0;
  };

  // These two are Executor::Run and Engine::Await, except that Cancel makes them fail.
  template <typename Body, typename Reply>
  CommandResult<Reply> RunOnRanks(BackgroundCommand<ForPush<Body>, Reply> command, Body body = {});
  Status Await(const std::function<StatusOr<bool>(StepContext&)>& condition);

  StatusOr<int64_t> NextVersion(const std::optional<int64_t>& current, uint64_t base_id) const;
  std::optional<int64_t> AdapterVersionNow() const;
  Status OpenBase(OpenOrder& order);
  Status AddToBatch(const std::vector<TensorSpec>& specs);
  Status DrainRequests();
  Status BeginOverwrite(StepContext& step);
  StatusOr<std::vector<ReserveOrder>> PlanReserve(const std::vector<DeclareReply>& replies, bool on_device);
  Status FindDeviceHosts();
  // A batch is sealed, then its staging is started, and then finished. Stage does all three.
  Status Seal();
  Status StartStaging();
  StatusOr<std::vector<StageReply>> FinishStaging();
  StatusOr<std::vector<StageReply>> Stage();
  Status VerifyDeltas(const std::vector<StageReply>& replies);
  StatusOr<AdapterSummary> KeepAdapter(const std::string& first_base_copy);
  Status CommitAdapter(const std::function<void()>& switched);
  Status CommitBase(const std::function<void()>& switched);

  const PushContext& context_;
  const PushRequest request_;
  const std::string id_ = RandomToken();

  int64_t tensors_ = 0;
  int64_t bytes_ = 0;
  size_t batch_tensors_ = 0;  // Declared and not yet sealed.
  std::vector<PendingDelta> deltas_;
  bool batch_on_device_ = false;  // Whether those were declared `on_device`.
  // For each host, whether all its ranks can map its DeviceInbox. Empty until FindDeviceHosts has run.
  std::vector<uint8_t> device_hosts_;
  std::vector<HostLayout> sealed_;
  std::vector<PendingDelta> sealed_deltas_;
  std::future<CommandResult<StageReply>> staging_;  // Of the sealed batch.
  BaseCoverage coverage_;
  Committed committed_;

  // What Close has to undo.
  std::atomic<bool> opened_ = false;
  bool balancer_frozen_ = false;
  bool holding_admission_ = false;
  bool overwriting_ = false;
  uint64_t adapter_id_ = 0;  // Set while the ranks may keep the adapter on behalf of this push.
  bool adapter_adopted_ = false;

  mutable std::mutex mutex_;  // Guards `cancelled_`.
  Status cancelled_;
};

}  // namespace moiety
