#include "runtime/sync/base_reading.h"

#include "runtime/balance/balancer.h"
#include "runtime/sync/checksum.h"
#include "runtime/sync/commands.h"
#include "runtime/worker/commands.h"

namespace moiety {

Status ReadBaseWeights(const PushContext& context, const std::function<Status(const BaseStatus& base)>& read) {
  return context.engine.ReadBase([&](const BaseStatus& base) {
    RETURN_IF_ERROR(context.engine.Call([&](StepContext& step) {
      // The copies of the last expert move may still be in the devices' queues, which Transfer does not wait for.
      RETURN_IF_ERROR(step.executor().Call(kSynchronizeDevice));
      context.balancer.Freeze();
      return OkStatus();
    }));
    Status status = read(base);
    context.engine.Post([&balancer = context.balancer](StepContext&) { balancer.Thaw(); });
    return status;
  });
}

StatusOr<WeightChecksums> ReadChecksums(const PushContext& context, const std::vector<std::string>& names) {
  const ParameterTable& table = context.parameters;
  ASSIGN_OR_RETURN(const std::vector<MatrixId> matrices, FindMatrices(table, names));
  WeightChecksums result;
  std::vector<std::vector<RegionChecksum>> regions;
  RETURN_IF_ERROR(ReadBaseWeights(context, [&](const BaseStatus& base) -> Status {
    result.version = base.version;
    ASSIGN_OR_RETURN(regions, context.engine.executor().Run(kChecksumBase, matrices));
    return OkStatus();
  }));
  ASSIGN_OR_RETURN(const std::vector<uint64_t> sums, CombineChecksums(table, matrices, regions));
  for (size_t i = 0; i < matrices.size(); ++i) {
    const Parameter& parameter = table.parameters()[matrices[i].parameter];
    result.tensors.push_back({parameter.NameOf(matrices[i].expert), parameter.dtype(), parameter.shape, sums[i]});
  }
  return result;
}

}  // namespace moiety
