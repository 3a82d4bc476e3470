// Assembles the parts of a rank, in the way that `moiety serve`, `moiety generate` and the benchmarks all need.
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

// The parts that every rank has.
struct Rank {
  // Collective, with the same status on every rank. The caller calls Worker::Start next.
  static StatusOr<Rank> Load(const EngineOptions& options, World& world);

  std::unique_ptr<Worker> worker;
  std::unique_ptr<AdapterStore> adapters;
  std::unique_ptr<RankBalancer> balancer;
};

// The parts that only rank 0 has. When it is destroyed, or Start fails, Worker::Follow returns on the other ranks.
struct Leader {
  static StatusOr<std::unique_ptr<Leader>> Start(Rank& rank, int max_queued_requests);

  std::unique_ptr<Executor> executor;
  std::unique_ptr<Engine> engine;
  std::unique_ptr<AdapterRegistry> adapters;
  std::unique_ptr<Balancer> balancer;
};

}  // namespace moiety
