// Chooses each step's rows for one data-parallel group.
#pragma once

#include <deque>
#include <memory>
#include <vector>

#include "runtime/engine/counters.h"
#include "runtime/engine/job.h"
#include "runtime/engine/kv_cache.h"
#include "runtime/engine/slot_broker.h"
#include "runtime/engine/step_plan.h"
#include "runtime/options/options.h"

namespace moiety {

// A sequence's part in a step, kept until the step comes back.
struct PlannedRows {
  Sequence* sequence = nullptr;
  int run = 0;
  std::shared_ptr<SlotLease> adapter_slot;
};

// Running sequences go first, oldest first; the youngest is preempted when pages run out.
class GroupScheduler {
 public:
  GroupScheduler(const EngineLimits& limits, bool prefix_caching, SlotBroker& slots, EngineCounters& counters);

  int running() const { return static_cast<int>(running_.size()); }
  int load() const { return running() + static_cast<int>(waiting_.size()); }
  // Whether another job could start soon. Jobs beyond that stay free to go to any group.
  bool wants_work() const;
  bool has_started_jobs() const;
  KvCache& cache() { return cache_; }
  const KvCache& cache() const { return cache_; }

  void Add(Job& job);
  // `rows` gets an entry for each of plan.sequences. With `admit` false, no job starts.
  void Plan(bool admit, GroupPlan& plan, std::vector<PlannedRows>& rows);
  // Takes a running sequence's pages away, and puts it first in the queue.
  void Requeue(Sequence& sequence);
  void Remove(Sequence& sequence);

 private:
  struct Pick {
    Sequence* sequence;
    int rows;
  };

  // False if it had to preempt.
  bool PickRunning(GroupPlan& plan);
  void PickWaiting(bool admit, GroupPlan& plan);
  void Start(Sequence& sequence, GroupPlan& plan);
  // The positions that need pages if the sequence gets `rows`.
  int Needed(const Sequence& sequence, int rows) const;
  // As many rows as the budget and the pages allow.
  void Take(Sequence& sequence, GroupPlan& plan);
  void Emit(const Pick& pick, GroupPlan& plan);
  void Unseat(Sequence& sequence);

  int max_num_seqs_;
  int max_num_batched_tokens_;
  int draft_tokens_;
  SlotBroker& adapter_slots_;
  EngineCounters& counters_;
  KvCache cache_;
  std::vector<Sequence*> running_;  // In the order they started.
  std::deque<Sequence*> waiting_;
  std::vector<int> free_slots_;
  int without_adapter_ = 0;  // Waiting sequences that the last plan passed over for want of an adapter slot.

  // While planning.
  std::vector<Pick> picks_;
  int budget_ = 0;
};

}  // namespace moiety
