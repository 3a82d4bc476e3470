#include "runtime/adapters/settings.h"

#include <set>

#include "core/text.h"
#include "lora/folder.h"

namespace moiety {
namespace {

bool TiesEmbeddings(const ParameterTable& table) {
  for (const LoraTarget& target : table.lora_targets()) {
    if (!target.replaceable || target.base.axis != ShardAxis::kOutputs) continue;
    const MatrixShard& head = target.base.parts[0];
    const StatusOr<Resolution> found =
        table.Resolve(head.modules.front() + ".weight", DType::kF32, {head.out, head.in});
    return found.ok() && found->tied;
  }
  return false;
}

}  // namespace

ModelTargets TargetsOf(const ParameterTable& table) {
  return {table.lora_targets(), TiesEmbeddings(table), table.unadapted_parts()};
}

Sharding ShardingOf(const EngineOptions& options, const ParameterTable& table, DType weight_dtype) {
  return {table.topology(), options.fully_sharded_loras, weight_dtype, table.placement().slots_per_rank()};
}

SlotFlags SlotFlagsOf(const EngineOptions& options) {
  return {options.max_loras, options.max_lora_rank, options.lora_target_modules, options.serving};
}

Status CheckNamedAdapters(const EngineOptions& options) {
  std::set<std::string> names;
  for (const NamedAdapter& named : options.lora_modules) {
    RETURN_IF_ERROR(CheckAdapterName(named.name));
    if (!names.insert(named.name).second) return Invalid("--lora-modules names ", Quoted(named.name), " twice");
  }
  if (options.max_cpu_loras > 0 && std::ssize(names) > options.max_cpu_loras) {
    return Invalid("--lora-modules names ", names.size(), " adapters, but --max-cpu-loras is ", options.max_cpu_loras);
  }
  return OkStatus();
}

Status AboutAdapter(const Status& status, const std::string& name) {
  return WithContext(status, "adapter " + Quoted(name));
}

}  // namespace moiety
