#include "runtime/rank/rank.h"

#include "runtime/balance/flags.h"

namespace moiety {

StatusOr<Rank> Rank::Load(const EngineOptions& options, World& world) {
  RETURN_IF_ERROR(CheckBalanceFlags(options));
  Rank rank;
  ASSIGN_OR_RETURN(rank.worker, Worker::Load(options, world));
  ASSIGN_OR_RETURN(rank.adapters, AdapterStore::Create(*rank.worker));
  const auto refresh = [&adapters = *rank.adapters](int layer) { return adapters.RefreshExperts(layer); };
  ASSIGN_OR_RETURN(rank.balancer, RankBalancer::Create(*rank.worker, refresh));
  return rank;
}

StatusOr<std::unique_ptr<Leader>> Leader::Start(Rank& rank, int max_queued_requests) {
  Worker& worker = *rank.worker;
  auto leader = std::make_unique<Leader>();
  leader->executor = worker.Lead();
  const EngineSettings settings = {.enable_prefix_caching = worker.options().enable_prefix_caching,
                                   .max_queued_requests = max_queued_requests,
                                   .dummy_weights = worker.options().dummy_weights};
  leader->engine = std::make_unique<Engine>(worker.limits(), settings, *leader->executor);
  ASSIGN_OR_RETURN(leader->adapters, AdapterRegistry::Attach(*rank.adapters, *leader->engine));
  ASSIGN_OR_RETURN(leader->balancer, Balancer::Create(worker, *leader->engine));
  return leader;
}

}  // namespace moiety
