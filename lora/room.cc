// The functions of slot_plan.h that measure one adapter against the adapter slots.
#include <algorithm>

#include "core/text.h"
#include "lora/slot_plan.h"

namespace moiety {
namespace {

Status Unreserved(const HostTensor& tensor, const std::string& module, const char* suffix) {
  return Invalid("tensor ", Quoted(tensor.name), " is for a weight that the adapter slots have no room for; restart ",
                 "with ", module.substr(module.rfind('.') + 1), suffix, " in --lora-target-modules, or all-linear");
}

Status CheckRank(const Pair& pair, const std::string& module, int reserved, int highest, bool fused) {
  if (!pair) return OkStatus();
  if (reserved == 0) return Unreserved(*pair.a.tensor, module, "");
  const int limit = std::min(fused ? 2 * reserved : reserved, highest);
  if (pair.rank() <= limit) return OkStatus();
  const std::string problem = absl::StrCat("tensor ", Quoted(pair.a.tensor->name), " has rank ", pair.rank());
  if (pair.rank() > kMaxLoraRank) {
    return Invalid(problem, ", but --max-lora-rank goes no higher than ", kMaxLoraRank, "; merge it into the model");
  }
  return Invalid(problem, ", but the adapter slots take ", limit, " there; restart with --max-lora-rank ",
                 fused ? CeilDiv(pair.rank(), 2) : pair.rank(), " or more");
}

}  // namespace

int64_t PackedBytes(const Adapter& adapter, const ModelTargets& model, const Sharding& sharding) {
  int64_t bytes = 0;
  for (int index = 0; index < model.size(); ++index) {
    bytes += TargetLayout(model[index], adapter.targets[index], sharding).bytes();
  }
  return bytes;
}

Status CheckRoom(const SlotPlan& plan, const Adapter& adapter, const ModelTargets& model, const Sharding& sharding) {
  if (plan.slots == 0) return Invalid("the engine has no adapter slots; restart with --max-loras 1 or more");
  const HostTensor* vocabulary = nullptr;
  std::string vocabulary_module;
  for (int index = 0; index < model.size(); ++index) {
    const TargetRoom& room = plan.rooms[index];
    const TargetFactors& factors = adapter.targets[index];
    for (size_t i = 0; i < factors.parts.size(); ++i) {
      const MatrixShard& part = model[index].base.parts[i];
      const PartFactors& own = factors.parts[i];
      for (const Pair& pair : own.pairs) {
        RETURN_IF_ERROR(CheckRank(pair, part.modules.front(), room.ranks[i], room.max_rank, own.fused));
      }
      if (!own.shared) continue;
      RETURN_IF_ERROR(CheckRank(own.shared, part.shared_modules.front(), room.shared_ranks[i], room.max_rank, false));
    }
    if (factors.replacement == nullptr) continue;
    const std::string& module = model[index].base.parts[0].modules.front();
    if (!room.replaces) return Unreserved(*factors.replacement, module, ".weight");
    if (model.IsVocabulary(index)) {
      vocabulary = factors.replacement;
      vocabulary_module = module;
    }
  }
  const int64_t bytes = PackedBytes(adapter, model, sharding);
  if (bytes <= plan.slot_bytes) return OkStatus();
  const std::string problem =
      absl::StrCat("it takes ", BytesText(bytes), " on a rank, but an adapter slot has ", BytesText(plan.slot_bytes));
  if (vocabulary == nullptr) return Invalid(problem, "; restart with a higher --max-lora-rank");
  return Invalid(problem, ", and ", Quoted(vocabulary->name), " replaces a whole weight; restart with ",
                 vocabulary_module, ".weight in --lora-target-modules");
}

LoraStages StagesOf(const Adapter& adapter, const ModelTargets& model) {
  LoraStages stages = LoraStages::kNone;
  for (int index = 0; index < model.size(); ++index) {
    if (adapter.targets[index].adapted()) stages = std::max(stages, model[index].stage);
  }
  return stages;
}

}  // namespace moiety
