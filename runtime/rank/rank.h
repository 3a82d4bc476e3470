// Start-up that `serve` and `generate` share.
#pragma once

#include <memory>

#include "core/status.h"
#include "runtime/adapters/registry.h"
#include "runtime/adapters/store.h"
#include "runtime/balance/balancer.h"
#include "runtime/balance/rank_balancer.h"
#include "runtime/engine/engine.h"
#include "runtime/worker/worker.h"

namespace moiety {

// What every rank has.
struct Rank {
  // Collective, with the same status on every rank. Worker::Start comes next.
  static StatusOr<Rank> Load(const EngineOptions& options, World& world);

  std::unique_ptr<Worker> worker;
  std::unique_ptr<AdapterStore> adapters;
  std::unique_ptr<RankBalancer> balancer;
};

// What the first rank has as well. Destroying it, or failing to make it, lets the others go.
struct Leader {
  static StatusOr<std::unique_ptr<Leader>> Start(Rank& rank, int max_queued_requests);

  std::unique_ptr<Executor> executor;
  std::unique_ptr<Engine> engine;
  std::unique_ptr<AdapterRegistry> adapters;
  std::unique_ptr<Balancer> balancer;
};

}  // namespace moiety
