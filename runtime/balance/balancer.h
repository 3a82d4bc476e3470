// Rank 0's half of expert balancing. It keeps a sliding window of expert loads, has a better placement planned on
// another thread, and moves the experts to it between steps.
#pragma once

#include <cstdint>
#include <memory>

#include "eplb/loads.h"
#include "eplb/placement.h"
#include "runtime/engine/engine.h"
#include "runtime/worker/worker.h"

namespace moiety {

struct RebalanceResult {
  int64_t experts_moved = 0;
  double imbalance_before = 1;
  double imbalance_after = 1;
};

struct LoadsSnapshot {
  Loads loads;
  int64_t steps = 0;
  double imbalance = 1;
};

// Every engine has one. Without --enable-eplb it only reports the placement.
class Balancer {
 public:
  // On the main thread, before Engine::Run. It adds its own hook, so it must outlive Run.
  static StatusOr<std::unique_ptr<Balancer>> Create(Worker& worker, Engine& engine);
  virtual ~Balancer() = default;

  // For the step thread. No expert moves from Freeze until the matching Thaw, and freezes nest. Experts that were on
  // their way are sent again afterwards, since a push may have changed them. The copies of an earlier move may still be
  // in the devices' queues.
  virtual void Freeze() = 0;
  virtual void Thaw() = 0;

  // For the main thread, after Engine::Run. Completes a plan that has started or is due.
  virtual Status Finish() = 0;

  // Any thread.
  virtual int64_t experts_moved() const = 0;

  // Any thread but the step thread. Once the engine has stopped they return UNAVAILABLE.
  // Rebalance plans from the loads so far, and returns when the experts have moved.
  virtual StatusOr<RebalanceResult> Rebalance() = 0;
  virtual StatusOr<LoadsSnapshot> CurrentLoads() = 0;
  virtual StatusOr<Placement> CurrentMap() = 0;
};

}  // namespace moiety
