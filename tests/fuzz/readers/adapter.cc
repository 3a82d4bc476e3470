// An input is a line for the scene, one of adapter_config.json, one of bytes for the values, and one for each tensor.
#include "lora/match.h"
#include "lora/pack.h"
#include "runtime/adapters/base_copies.h"
#include "runtime/adapters/settings.h"
#include "tests/fuzz/readers/readers.h"
#include "tests/fuzz/readers/scene.h"

namespace moiety::fuzz {
namespace {

constexpr int64_t kMostAdapterBytes = 1 << 20;

// False if the tensors are too large to make, and stay a manifest.
bool FillTensors(TensorSet& set, const std::string& pattern) {
  int64_t room = kMostAdapterBytes;
  for (HostTensor& tensor : set.tensors) {
    if (tensor.bytes() > room) return false;
    room -= tensor.bytes();
    const std::string values = Repeat(pattern, tensor.bytes());
    const auto exact = std::make_shared<std::vector<char>>(values.begin(), values.end());
    tensor.data = reinterpret_cast<const std::byte*>(exact->data());
    set.owners.push_back(exact);
  }
  return true;
}

void FillSlot(const Adapter& adapter, const SlotPlan& plan, const ParameterTable& table, const Sharding& sharding) {
  std::vector<std::byte> slot(plan.slot_bytes);
  auto address = reinterpret_cast<uintptr_t>(slot.data());
  std::vector<Block> blocks;
  for (size_t index = 0; index < plan.rooms.size(); ++index) {
    MOIETY_CHECK(plan.rooms[index].bound() || !adapter.targets[index].adapted(), "a target would be dropped");
    const LoraTarget& target = table.lora_targets()[index];
    std::span<const int32_t> experts;
    if (target.base.routed()) {
      experts = std::span(table.placement().layers[target.base.moe_layer])
                    .subspan(sharding.topology.ep_rank() * sharding.expert_slots, sharding.expert_slots);
    }
    const TargetLayout layout(target, adapter.targets[index], sharding, address);
    layout.LayOut(experts, blocks);
    address += layout.bytes();
  }
  MOIETY_CHECK(address <= reinterpret_cast<uintptr_t>(slot.data() + slot.size()), "it is larger than its slot");
  for (const Batch& batch : MakeBatches(blocks, 4096)) Pack(batch, reinterpret_cast<std::byte*>(batch.address()));
}

// What takes longer to work out than an input takes to read.
struct Slots {
  explicit Slots(const Scene& scene)
      : flags(SlotFlagsOf(scene.options)),
        targets(TargetsOf(*scene.model.table)),
        sharding(ShardingOf(scene.options, *scene.model.table, scene.model.weight_dtype)),
        for_pushes(Plan({}).value()) {}

  StatusOr<SlotPlan> Plan(std::span<const Adapter* const> named) const {
    return PlanSlots(flags, named, targets, sharding,
                     [](int64_t bytes, bool) { return bytes <= 16 * kMostAdapterBytes; });
  }

  SlotFlags flags;
  ModelTargets targets;
  Sharding sharding;
  SlotPlan for_pushes;
};

Status LoadAdapter(const Scene& scene, const std::string& config, TensorSet tensors, bool filled) {
  static std::map<const Scene*, Slots> known;
  const Slots& slots = known.try_emplace(&scene, scene).first->second;
  const auto& [flags, targets, sharding, for_pushes] = slots;
  const ParameterTable& table = *scene.model.table;
  ASSIGN_OR_RETURN(const std::shared_ptr<Adapter> adapter, MatchAdapter(config, std::move(tensors), targets));
  if (filled) {
    RETURN_IF_ERROR(CheckFinite(*adapter, 0, 1, 1));
    ASSIGN_OR_RETURN(const std::vector<uint8_t> differ, CompareWithBase(adapter->copies, table, *scene.device));
    for (size_t i = 0; i < differ.size(); ++i) adapter->copies[i].differs = differ[i] != 0;
    ApplyCopies(*adapter);
  }
  const Adapter* const named = adapter.get();
  ASSIGN_OR_RETURN(const SlotPlan at_start, slots.Plan({&named, 1}));
  for (const SlotPlan* plan : {&at_start, &for_pushes}) {
    RETURN_IF_ERROR(CheckRoom(*plan, *adapter, targets, sharding));
    if (filled) FillSlot(*adapter, *plan, table, sharding);
  }
  return OkStatus();
}

bool TryAdapter(const std::string& input) {
  std::istringstream lines(input);
  std::string name;
  std::string config;
  std::string pattern;
  std::getline(std::getline(std::getline(lines, name), config), pattern);
  const Scene* scene = FindScene(name);
  if (scene == nullptr) return false;
  TensorSet set;
  for (std::string line; std::getline(lines, line);) {
    std::istringstream words(line);
    const HostTensor& tensor = set.tensors.emplace_back(ReadTensor(words));
    if (!ByteSize(tensor.dtype, tensor.shape).ok()) return false;  // Neither a file nor a push gets that far.
  }
  const bool filled = FillTensors(set, pattern);
  return LoadAdapter(*scene, config, std::move(set), filled).ok();
}

// An adapter of rank 2 for each target of the last layer, with a pair for each part and expert.
std::vector<std::string> AdapterSeeds() {
  std::vector<std::string> seeds;
  for (const std::string& name : SceneNames()) {
    for (const LoraTarget& target : FindScene(name)->model.table->lora_targets()) {
      if (target.base.axis == ShardAxis::kEmbedding || target.base.parts[0].modules[0].find(".0.") != std::string::npos)
        continue;
      std::string paths;
      std::string tensors;
      for (const MatrixShard& part : target.base.parts) {
        for (int expert = 0; expert < std::max(target.base.experts, 1); ++expert) {
          const std::string path = ExpertPath(part.modules[0], expert);
          const std::string module = "base_model.model." + path;
          paths.append(paths.empty() ? "\"" : ", \"").append(path).append("\"");
          tensors += TensorLine(module + ".lora_A.weight", DType::kF32, {2, part.in});
          tensors += TensorLine(module + ".lora_B.weight", DType::kBF16, {part.out, 2});
        }
      }
      seeds.push_back(
          absl::StrCat(name, "\n", R"({"r": 2, "lora_alpha": 4, "target_modules": [)", paths, "]}\n\n", tensors));
    }
  }
  return seeds;
}

}  // namespace

Reader AdapterReader() { return {"adapter", TryAdapter, AdapterSeeds}; }

}  // namespace moiety::fuzz
