// Rank 0's half of balancing: keeps the window of loads, has plans made, and drives the moves.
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

// Exists in every engine; without --enable-eplb it only reports the map.
class Balancer {
 public:
  // On the main thread, before Engine::Run. It adds its own hook, so it must outlive Run.
  static StatusOr<std::unique_ptr<Balancer>> Create(Worker& worker, Engine& engine);
  virtual ~Balancer() = default;

  // Step thread. From Freeze to the matching Thaw no layer switches, and whatever has reached the move buffer is sent
  // again afterwards. Freezes nest. The copies of an earlier switch may still be in the devices' queues.
  virtual void Freeze() = 0;
  virtual void Thaw() = 0;

  // Main thread, after Engine::Run: completes a plan that has started.
  virtual Status Finish() = 0;

  // Any thread.
  virtual int64_t experts_moved() const = 0;

  // Any thread but the step thread. Once the engine has stopped they return UNAVAILABLE.
  virtual StatusOr<RebalanceResult> Rebalance() = 0;
  virtual StatusOr<LoadsSnapshot> CurrentLoads() = 0;
  virtual StatusOr<Placement> CurrentMap() = 0;
};

}  // namespace moiety
