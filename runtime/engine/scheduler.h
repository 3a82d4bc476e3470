// Turns requests into step plans, and results into outputs. It knows no device and no thread.
#pragma once

#include <cstdint>
#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <random>
#include <string>
#include <vector>

#include "runtime/engine/adapter_directory.h"
#include "runtime/engine/counters.h"
#include "runtime/engine/group_scheduler.h"
#include "runtime/engine/step_context.h"
#include "runtime/engine/step_reader.h"

namespace moiety {

struct Delivery {
  std::shared_ptr<OutputSink> sink;
  Output output;
};

// Every call is allowed with steps in flight.
class Scheduler {
 public:
  Scheduler(const EngineLimits& limits, bool prefix_caching);
  Scheduler(const Scheduler&) = delete;
  Scheduler& operator=(const Scheduler&) = delete;

  void SetAdapters(AdapterDirectory& adapters) { adapters_ = &adapters; }

  // Keys must rise. The request is valid, unless `refusal` says why not.
  void Add(JobKey key, Request request, std::shared_ptr<OutputSink> sink, const Status& refusal);

  // The next step, which is now in flight, or null if there is nothing to run. With `admit` false, no request starts.
  const StepPlan* Plan(bool admit);
  // For the oldest step in flight.
  void Reconcile(const StepResult& result);
  // Outputs that are ready. The caller empties it.
  std::vector<Delivery>& outbox() { return outbox_; }

  void Cancel(uint64_t ticket);
  // Returns how many requests it ended.
  int AbortIf(const std::function<bool(const Request&)>& chosen);
  void FailAll(const Status& error);

  // See StepContext.
  void AdapterChanged(const std::string& name, RunningPolicy running);
  void BaseChanged(int64_t version, RunningPolicy running);
  // The KV cache is lost: started requests will be recomputed.
  void DropCache() { BaseChanged(base_version_, RunningPolicy::kRecompute); }

  int64_t base_version() const { return base_version_; }
  int steps_in_flight() const { return static_cast<int>(flights_.size()); }
  bool drained() const;
  int unfinished_samples() const { return unfinished_samples_; }
  int running_samples() const;
  int64_t used_pages() const;
  const EngineCounters& counters() const { return counters_; }

 private:
  struct Flight {
    StepPlan plan;
    std::vector<std::vector<PlannedRows>> rows;  // [group][sequence]
    int64_t base_version = 0;
    std::vector<std::unique_ptr<Job>> retired;  // Finished, but `rows` may point at them.
  };

  StatusOr<std::shared_ptr<AdapterLease>> Lease(const std::string& name);
  void AssignGroups();
  void MakeSamples(Job& job);
  void Apply(const PlannedRows& rows, SequenceStep step, SequenceResult result, int64_t base_version);
  // Cuts a step that verified drafts, and its result, down to the rows that count.
  void KeepAccepted(const Sequence& sequence, SequenceStep& step, SequenceResult& result);
  bool Stops(const Request& request, int32_t token) const;
  void Deliver(Sequence& sequence, FinishReason reason);
  void CrossCommit(Job& job, RunningPolicy running);
  // Newest first, so that requeuing them one by one keeps their order.
  std::vector<Job*> Select(const std::function<bool(const Job&)>& chosen);
  // These three end the job, and may free it.
  void Abort(Job& job);
  void Fail(Job& job, const Status& error);
  void Retire(Job& job);

  EngineLimits limits_;
  AdapterDirectory* adapters_ = nullptr;
  std::mt19937_64 seeds_;
  EngineCounters counters_;
  SlotBroker adapter_slots_;
  std::vector<GroupScheduler> groups_;
  std::map<JobKey, std::unique_ptr<Job>> jobs_;
  JobKey last_assigned_ = {0, -1};  // Later jobs have no group yet.
  int unfinished_samples_ = 0;
  std::deque<Flight> flights_;
  std::vector<Delivery> outbox_;
  int64_t base_version_ = 0;
};

}  // namespace moiety
