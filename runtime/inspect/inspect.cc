#include "runtime/inspect/inspect.h"

#include <unistd.h>

#include <algorithm>

#include "core/parallel_for.h"
#include "lora/folder.h"
#include "lora/match.h"
#include "runtime/adapters/settings.h"
#include "runtime/inspect/inspect_report.h"
#include "runtime/inspect/step_memory.h"
#include "runtime/models/describe.h"
#include "runtime/weights/formats.h"

namespace moiety {
namespace {

constexpr int kMostRanks = 4096;

class Inspector {
 public:
  explicit Inspector(const InspectOptions& options)
      : options_(options.engine),
        ranks_(options.ranks != 0
                   ? options.ranks
                   : int64_t{std::max(options_.tensor_parallel_size, 1)} * std::max(options_.data_parallel_size, 1)),
        // The machine that inspects is often not the one that serves.
        on_gpu_(options_.device != DeviceChoice::kCpu && options_.dtype != DTypeChoice::kFloat32) {
    options_.serving = true;
  }

  const Inspection& found() const { return found_; }
  const Status& refusal() const { return refusal_; }

  // Fails only if there is nothing to show. What the engine would refuse is kept in refusal().
  Status Run() {
    if (ranks_ < 1 || ranks_ > kMostRanks) return Invalid("--ranks must be from 1 to ", kMostRanks, ", not ", ranks_);
    RETURN_IF_ERROR(CheckNamedAdapters(options_));
    OpenCheckpoint();
    ASSIGN_OR_RETURN(const ModelDescription first, Describe(0));
    Summarize(first);
    ReadCheckpoint(*first.table);
    const ModelTargets targets = TargetsOf(*first.table);
    for (const NamedAdapter& named : options_.lora_modules) {
      found_.adapters.push_back({named.name, named.folder});
      adapters_.emplace_back();
      RefuseAdapter(adapters_.size() - 1, ReadAdapter(targets, found_.adapters.back(), adapters_.back()));
    }
    for (int rank = 0; rank < ranks_; ++rank) RETURN_IF_ERROR(Measure(rank));
    return OkStatus();
  }

 private:
  StatusOr<ModelDescription> Describe(int rank) const {
    return DescribeModel(options_, rank, static_cast<int>(ranks_), on_gpu_,
                         found_.has_checkpoint ? &checkpoint_ : nullptr);
  }

  void OpenCheckpoint() {
    const auto exists = [this](const char* file) { return access((options_.model + file).c_str(), F_OK) == 0; };
    if (options_.dummy_weights || !(exists("/model.safetensors") || exists("/model.safetensors.index.json"))) return;
    StatusOr<TensorSet> checkpoint = OpenShardedSafetensors(options_.model, "model");
    refusal_.Update(checkpoint.status());
    found_.has_checkpoint = checkpoint.ok();
    if (checkpoint.ok()) checkpoint_ = *std::move(checkpoint);
  }

  void Summarize(const ModelDescription& model) {
    const ParameterTable& table = *model.table;
    found_.model_type = model.model_type;
    found_.layers = model.layers;
    found_.dtype = model.weight_dtype;
    found_.moe_layers = static_cast<int>(table.placement().layers.size());
    found_.tensor_parallel_size = table.topology().tp_size;
    found_.data_parallel_size = table.topology().dp_size;
    found_.expert_parallel = table.topology().expert_parallel;
    for (const Parameter& parameter : table.parameters()) {
      found_.experts = std::max(found_.experts, parameter.experts);
      if (parameter.role == Role::kScales) continue;
      const int64_t count = parameter.total_rows() * parameter.total_inputs() * std::max(parameter.experts, 1);
      found_.parameters += count;
      if (parameter.role == Role::kCodes) found_.packed_parameters[NameOf(parameter.format())] += count;
    }
  }

  void ListParameters(const ParameterTable& table) {
    for (const Parameter& parameter : table.parameters()) {
      for (int expert = 0; expert < std::max(parameter.experts, 1); ++expert) {
        const std::string name = parameter.NameOf(expert);
        found_.tensors.push_back({name, parameter.dtype(), parameter.shape, name, "weight"});
      }
    }
  }

  void ReadCheckpoint(const ParameterTable& table) {
    if (!found_.has_checkpoint) return ListParameters(table);
    Coverage coverage(table);
    for (const HostTensor& tensor : checkpoint_.tensors) {
      const StatusOr<Resolution> resolved = table.ResolveStored(tensor);
      const Status status = resolved.ok() ? coverage.Add(tensor.name, *resolved) : resolved.status();
      refusal_.Update(status);
      InspectedTensor& item = found_.tensors.emplace_back(InspectedTensor{tensor.name, tensor.dtype, tensor.shape});
      if (!status.ok() || !resolved->skipped.empty()) {
        item.use = status.ok() ? "skipped" : "refused";
        item.detail = status.ok() ? resolved->skipped : std::string(status.message());
      } else {
        item.use = "weight";
        item.maps_to = NamesOf(table, resolved->pieces);
      }
    }
    refusal_.Update(coverage.RequireAll());
  }

  static std::string NamesOf(const ParameterTable& table, const std::vector<Piece>& pieces) {
    const Parameter& first = table.parameters()[pieces.front().parameter];
    if (pieces.size() == 1) return first.NameOf(pieces.front().expert);
    const Parameter& last = table.parameters()[pieces.back().parameter];
    return &first == &last ? first.name : absl::StrCat(first.name, " + ", last.name);
  }

  static Status ReadAdapter(const ModelTargets& targets, InspectedAdapter& found, std::shared_ptr<Adapter>& adapter) {
    ASSIGN_OR_RETURN(AdapterFiles files, OpenAdapterFolder(found.folder));
    for (const HostTensor& tensor : files.tensors.tensors) {
      found.bytes += tensor.bytes();
      found.tensors.push_back({tensor.name, tensor.dtype, tensor.shape, "", "not used"});
    }
    std::vector<TensorUse> uses;
    ASSIGN_OR_RETURN(adapter, MatchAdapter(files.config, std::move(files.tensors), targets, &uses));
    for (const TensorUse& use : uses) {
      const HostTensor& tensor = *use.tensor;
      found.tensors[&tensor - adapter->source.tensors.data()] = {tensor.name, tensor.dtype, tensor.shape, use.module,
                                                                 use.role,    use.layout,   use.rank,     use.scale};
    }
    found.warnings = adapter->warnings;
    return CheckFinite(*adapter, 0, 1, CoresFor());
  }

  void RefuseAdapter(size_t index, const Status& status) {
    InspectedAdapter& adapter = found_.adapters[index];
    if (adapter.error.empty()) adapter.error = std::string(status.message());
    refusal_.Update(AboutAdapter(status, adapter.name));
  }

  // Rank 0's shards are the largest, so its figure bounds every rank's.
  Status MeasureStep(const SlotPlan& plan) {
    ASSIGN_OR_RETURN(const Model model, DeclareModel(options_, 0, static_cast<int>(ranks_), on_gpu_,
                                                     found_.has_checkpoint ? &checkpoint_ : nullptr));
    int max_lora_rank = 0;
    for (const TargetRoom& room : plan.rooms) max_lora_rank = std::max(max_lora_rank, room.max_rank);
    const StatusOr<int64_t> bytes = StepBytes(options_, model, max_lora_rank, on_gpu_);
    refusal_.Update(bytes.status());
    found_.step_bytes = bytes.value_or(0);
    return OkStatus();
  }

  Status Measure(int rank) {
    ASSIGN_OR_RETURN(const ModelDescription model, Describe(rank));
    const ModelTargets targets = TargetsOf(*model.table);
    const Sharding sharding = ShardingOf(options_, *model.table, model.weight_dtype);
    std::vector<const Adapter*> named;
    for (const std::shared_ptr<Adapter>& adapter : adapters_) {
      if (adapter) named.push_back(adapter.get());
    }
    const FitsMemory always = [](int64_t, bool) { return true; };
    ASSIGN_OR_RETURN(const SlotPlan plan, PlanSlots(SlotFlagsOf(options_), named, targets, sharding, always));
    if (rank == 0) {
      found_.adapter_slots = plan.slots;
      found_.slots_summary = plan.summary;
      RETURN_IF_ERROR(MeasureStep(plan));
    }
    const int64_t cache_bytes = model.cache_bytes_per_token;
    InspectedRank& memory = found_.ranks.emplace_back(InspectedRank{model.table->bytes(), plan.bytes(), cache_bytes});
    memory.state_bytes = model.state_bytes;
    for (size_t i = 0; i < adapters_.size(); ++i) {
      memory.packed_bytes.push_back(adapters_[i] ? PackedBytes(*adapters_[i], targets, sharding) : 0);
      if (adapters_[i]) RefuseAdapter(i, CheckRoom(plan, *adapters_[i], targets, sharding));
    }
    return OkStatus();
  }

  EngineOptions options_;
  int64_t ranks_;
  bool on_gpu_;
  TensorSet checkpoint_;
  Inspection found_;
  std::vector<std::shared_ptr<Adapter>> adapters_;  // Null for an adapter that does not fit the model.
  Status refusal_;
};

}  // namespace

Status RunInspect(const InspectOptions& options, std::ostream& out) {
  Inspector inspector(options);
  RETURN_IF_ERROR(inspector.Run());
  out << (options.json ? InspectionJson(inspector.found()) : InspectionText(inspector.found(), options.all_tensors));
  out.flush();  // Otherwise the caller's error could appear in the middle of the report.
  return inspector.refusal();
}

}  // namespace moiety
