#include "runtime/check/check.h"

#include "parallel/hosts.h"
#include "runtime/check/collectives.h"
#include "runtime/check/links.h"
#include "runtime/check/push_network.h"
#include "runtime/check/settings.h"
#include "runtime/check/token_trial.h"
#include "runtime/worker/binding.h"

namespace moiety {
namespace {

Status CheckTensorTraffic(const CheckContext& context, const EngineOptions& options, const Topology& topology,
                          const NcclLog& log) {
  ASSIGN_OR_RETURN(const int ranks_per_host, RanksPerHost(context.world));
  // Gives each run of `ranks` consecutive ranks a communicator.
  const auto connect = [&](int ranks) {
    const bool peer_memory = !options.disable_custom_all_reduce && ranks_per_host % ranks == 0;
    return MakeCommunicator(context.world, context.backend, topology.rank / ranks,
                            {options.deterministic, peer_memory});
  };
  ASSIGN_OR_RETURN(const std::shared_ptr<Communicator> all, connect(topology.ranks()));
  RETURN_IF_ERROR(CheckRankPairs(context, *all, log));
  RETURN_IF_ERROR(CheckCollectives(context, *all, "all ranks"));
  std::shared_ptr<Communicator> group = all;
  if (topology.dp_size > 1) {
    ASSIGN_OR_RETURN(group, connect(topology.tp_size));
    if (group->size() > 1)
      RETURN_IF_ERROR(CheckCollectives(context, *group, absl::StrCat("TP groups of ", group->size())));
  }
  return CheckTokenExchange(context, options, topology, ranks_per_host, {&context.backend, all.get(), group.get()});
}

Status CheckAll(const CheckOptions& check, const EngineOptions& options, World& world, CheckReport& report) {
  ASSIGN_OR_RETURN(const Topology topology, Topology::Make(world.rank(), world.size(), options.tensor_parallel_size,
                                                           options.data_parallel_size, /*expert_parallel=*/true));
  CompareEnvironments(world);
  const NcclLog log;
  ASSIGN_OR_RETURN(const Binding binding, BindDevice(options, world));
  const CheckContext context = {world, *binding.backend, report};
  ListHosts(context);
  report.StartTable();
  if (world.size() > 1) CheckControlMessages(context);
  CheckPushNetwork(context, check.push_host, check.interface_chosen);
  if (context.device().is_gpu()) RETURN_IF_ERROR(CheckHostCopies(context));
  return world.size() > 1 ? CheckTensorTraffic(context, options, topology, log) : OkStatus();
}

}  // namespace

Status RunCheck(const CheckOptions& check, const EngineOptions& options, World& world, std::ostream& out) {
  CheckReport report(world, out);
  RETURN_IF_ERROR(CheckAll(check, options, world, report));
  return report.Finish();
}

}  // namespace moiety
