#include "runtime/check/check.h"

#include "parallel/topology.h"
#include "runtime/check/collectives.h"
#include "runtime/check/links.h"
#include "runtime/check/push_network.h"
#include "runtime/check/settings.h"
#include "runtime/worker/binding.h"

namespace moiety {
namespace {

Status CheckTensorTraffic(const CheckContext& context, const EngineOptions& options, const Topology& topology,
                          const NcclLog& log) {
  const CommunicatorOptions how = {options.deterministic, !options.disable_custom_all_reduce};
  ASSIGN_OR_RETURN(const auto all, MakeCommunicator(context.world, context.backend, 0, how));
  RETURN_IF_ERROR(CheckRankPairs(context, *all, log));
  RETURN_IF_ERROR(CheckCollectives(context, *all, "all ranks"));
  if (topology.tp_size == 1 || topology.dp_size == 1) return OkStatus();
  ASSIGN_OR_RETURN(const auto group, MakeCommunicator(context.world, context.backend, topology.dp_rank(), how));
  return CheckCollectives(context, *group, absl::StrCat("TP groups of ", topology.tp_size));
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
