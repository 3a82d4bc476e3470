// One push as rank 0 drives it through the ranks.
#pragma once

#include <cstdint>
#include <functional>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "runtime/engine/step_context.h"
#include "runtime/sync/commands.h"
#include "runtime/sync/inbox.h"

namespace moiety {

class AdapterRegistry;
class Balancer;
class Engine;

struct PushRequest {
  PushTarget target;
  std::optional<int64_t> version;
  std::optional<int64_t> if_version;
  RunningPolicy running = RunningPolicy::kFinish;
  double idle_timeout = 120;
  bool read_only = false;  // A dry run, or a reading of checksums.
};

struct Declared {
  int64_t first_tensor = 0;
  std::vector<HostLayout> hosts;
  std::vector<std::string> stored_dtypes;
};

struct Committed {
  int64_t version = 0;
  double staging_seconds = 0;
  double switch_seconds = 0;
};

// The parts of an engine that pushes act on.
struct PushScene {
  Engine& engine;
  AdapterRegistry& adapters;
  Balancer& balancer;
  std::vector<int> host_leaders;
};

// Calls wait for the step thread, and come from one other thread at a time. After an error only Close may follow.
class Transaction {
 public:
  Transaction(const PushScene& scene, PushRequest request);

  const std::string& id() const { return id_; }
  const PushRequest& request() const { return request_; }
  bool opened() const { return opened_; }

  Status Open();
  // Checks tensors without making room for them.
  StatusOr<std::vector<DeclareReply>> Check(std::vector<TensorSpec> specs, bool last);
  StatusOr<Declared> Declare(std::vector<TensorSpec> specs, bool last);
  Status Flush();
  // `switched` runs on the step thread, together with the switch.
  StatusOr<Committed> Commit(const std::function<void()>& switched);
  // Since a chunk last reached any host; or the error that a chunk met.
  StatusOr<double> IdleSeconds();
  // Runs a step on every rank, and waits for all their replies.
  StatusOr<std::vector<std::string>> Run(PushStep step, const std::string& argument = "");
  // Frees everything and lets the engine go on. `failure` is OK after a commit. Returns what to tell the sender.
  Status Close(const Status& failure);

  // Any thread. The call under way, or else the next, fails with `cause`, unless the switch has happened.
  void Cancel(const Status& cause);
  Status cancelled() const;

 private:
  struct PendingDelta {
    size_t index = 0;  // Within the batch.
    std::string name;
    uint64_t checksum = 0;
  };

  Status WaitUntil(const std::function<StatusOr<bool>(StepContext&)>& reached, bool cancellable = true);
  StatusOr<std::vector<std::string>> Collect(PushStep first, PushStep again, const std::string& argument);
  Status Stage();
  Status Drain();
  Status LoadAdapter();

  // On the step thread.
  StatusOr<std::vector<std::string>> Send(StepContext& context, PushStep step, const std::string& argument = "");
  StatusOr<int64_t> NextVersion(StepContext& context) const;
  Status SwitchBase(StepContext& context, int64_t version);

  const PushScene& scene_;
  const PushRequest request_;
  const std::string id_ = RandomToken();

  int64_t tensors_ = 0;
  int64_t bytes_ = 0;
  size_t batch_tensors_ = 0;
  std::vector<PendingDelta> deltas_;
  double staging_seconds_ = 0;

  // What Close must undo.
  bool opened_ = false;
  bool holding_admission_ = false;
  bool suspended_ = false;
  bool damaging_ = false;  // Live weights may have changed.
  uint64_t adapter_id_ = 0;

  mutable std::mutex mutex_;
  Status cancelled_;
};

}  // namespace moiety
