#include "runtime/models/model.h"

#include <set>

#include "core/log.h"
#include "core/text.h"
#include "runtime/models/expert_placement.h"
#include "runtime/models/model_folder.h"
#include "runtime/weights/loader.h"

namespace moiety {
namespace {

StatusOr<DType> ChooseDType(DTypeChoice choice, const ModelConfig& config, bool on_gpu) {
  if (on_gpu && choice == DTypeChoice::kFloat32)
    return Invalid("--dtype float32 runs only on the CPU; add --device cpu");
  const bool bf16 = choice == DTypeChoice::kAuto ? on_gpu || config.stored_in_bf16 : choice == DTypeChoice::kBfloat16;
  return bf16 ? DType::kBF16 : DType::kF32;
}

// The head for --num-speculative-tokens. `checkpoint` may be null.
StatusOr<const DraftHeadConfig*> FindDraftHead(const ModelConfig& config, const TensorSet* checkpoint) {
  constexpr const char* kNeed = "--num-speculative-tokens needs a multi-token prediction head, and ";
  const DraftConfig& draft = config.draft;
  if (!draft.unsupported_drafter.empty()) {
    return Invalid(kNeed, "this ", config.model_type, " has another kind of drafter, ", draft.unsupported_drafter);
  }
  if (!draft.head) return Invalid(kNeed, "this ", config.model_type, " has none");
  const std::string norm = absl::StrCat(draft.head->prefix, draft.head->token_norm, ".weight");
  const auto is_norm = [&](const HostTensor& tensor) { return ReleasedName(tensor.name, config.renames) == norm; };
  if (checkpoint == nullptr || std::ranges::any_of(checkpoint->tensors, is_norm)) return &*draft.head;
  return Invalid(kNeed, "the checkpoint has no ", Quoted(norm), "; transformers drops the head when it saves a model");
}

// Fills in the model's table and layers. `draft_head` may be null. Returns Builder::needs_pool.
StatusOr<bool> DeclareLayers(const Topology& topology, Placement placement, const Formats& formats,
                             const DraftHeadConfig* draft_head, Model& model) {
  const int last_moe_layer = static_cast<int>(placement.layers.size()) - 1;
  model.table = std::make_unique<ParameterTable>(topology, model.config.renames);
  model.table->placement() = std::move(placement);
  model.table->quantises_on_load() = formats.on_load();
  if (formats.model_optimizer()) {
    for (const char* leaf : {".input_scale", ".k_scale", ".v_scale"})
      model.table->AddSkipRule(
          {"", leaf, absl::StrCat("*", leaf, ", since no fixed scale rounds activations or the KV cache")});
  }
  if (formats.has_int4()) model.table->AddSkipRule({"", ".weight_shape", "*.weight_shape, since the config gives it"});
  Builder builder(model.config, model.weight_dtype, formats, *model.table);
  model.decoder = std::make_unique<Decoder>(builder);
  if (draft_head != nullptr) {
    model.draft_head = MakeDraftHead(builder, model.decoder->vocabulary(), *draft_head, last_moe_layer);
  }
  RETURN_IF_ERROR(builder.status());
  model.caches = builder.caches();
  return builder.needs_pool();
}

// Recurrent states stay as they are.
Status UseFp8Caches(Model& model) {
  if (!HasGroupedAttention(model.config)) {
    return Invalid("--kv-cache-dtype fp8 is for grouped-query attention, and this ", model.config.model_type,
                   " has none");
  }
  for (CacheSpec& cache : model.caches) {
    if (!cache.state) cache.dtype = DType::kF8E4M3;
  }
  return OkStatus();
}

std::set<WeightFormat> PackedFormats(const ParameterTable& table) {
  std::set<WeightFormat> formats;
  for (const Storage& storage : table.storages()) {
    if (storage.weight.packed()) formats.insert(storage.weight.format());
  }
  return formats;
}

// A gated shared MLP takes six launches of its own, and none as one more route of each token. Without expert
// parallelism and loads the placement shows nowhere, so it is mixed whenever the shared MLP has the routed experts'
// shape and format.
bool PrefersMixPlacement(const EngineOptions& options, const ModelConfig& config) {
  return !config.moe.names.shared_gate.empty() && !options.mix_placement && !options.enable_expert_parallel &&
         !options.enable_eplb;
}

StatusOr<Model> DeclareStoredModel(const EngineOptions& options, int rank, int ranks, bool on_gpu) {
  StatusOr<TensorSet> checkpoint = OpenShardedSafetensors(options.model, "model");
  // An error in the config is reported before one about the checkpoint's files, since it often explains that one.
  ASSIGN_OR_RETURN(Model model, DeclareModel(options, rank, ranks, on_gpu, checkpoint.ok() ? &*checkpoint : nullptr));
  ASSIGN_OR_RETURN(model.checkpoint, std::move(checkpoint));
  RETURN_IF_ERROR(WithContext(CheckCheckpoint(*model.table, model.checkpoint), options.model));
  return model;
}

}  // namespace

StatusOr<Model> DeclareModel(const EngineOptions& options, int rank, int ranks, bool on_gpu,
                             const TensorSet* checkpoint) {
  ASSIGN_OR_RETURN(const Topology topology, Topology::Make(rank, ranks, options.tensor_parallel_size,
                                                           options.data_parallel_size, options.enable_expert_parallel));
  if (options.expert_exchange != ExchangeChoice::kAuto && !topology.expert_parallel) {
    return Invalid("--expert-exchange needs --enable-expert-parallel");
  }
  ASSIGN_OR_RETURN(ModelFolder folder, ReadModelFolder(options));
  Model model{.config = std::move(folder.config), .served = std::move(folder.served)};
  const DraftHeadConfig* draft_head = nullptr;
  if (options.num_speculative_tokens > 0) {
    ASSIGN_OR_RETURN(draft_head, FindDraftHead(model.config, checkpoint));
  }
  ASSIGN_OR_RETURN(model.weight_dtype, ChooseDType(options.dtype, model.config, on_gpu));
  ASSIGN_OR_RETURN(const Formats formats,
                   Formats::Make(std::move(folder.quantisation), checkpoint, model.config.renames));
  const auto declare = [&](const EngineOptions& flags, bool shared_pool) -> StatusOr<bool> {
    ASSIGN_OR_RETURN(Placement placement, PlaceExperts(flags, model.config, topology, shared_pool));
    return DeclareLayers(topology, std::move(placement), formats, draft_head, model);
  };
  // Whether shared experts need a pool depends on the formats that the layers choose, so under mix placement a trial
  // declaration finds that out. The trial ignores the expert map, which can only be read once the answer is known.
  bool shared_pool = false;
  if (options.mix_placement) {
    EngineOptions trial = options;
    trial.expert_map.clear();
    ASSIGN_OR_RETURN(shared_pool, declare(trial, false));
  }
  bool declared = false;
  if (PrefersMixPlacement(options, model.config)) {
    EngineOptions mixed = options;
    mixed.mix_placement = true;
    const StatusOr<bool> needs_pool = declare(mixed, false);
    declared = needs_pool.ok() && !*needs_pool;
  }
  if (!declared) RETURN_IF_ERROR(declare(options, shared_pool).status());
  model.table->compresses() = on_gpu && !options.disable_weight_compression;
  if (options.fp8_kv_cache) RETURN_IF_ERROR(UseFp8Caches(model));
  if (options.fp8_activations && !PackedFormats(*model.table).contains(WeightFormat::kFp8))
    return Invalid("--fp8-activations needs FP8 weights, and this ", model.config.model_type, " has none");
  return model;
}

StatusOr<Model> OpenModel(const EngineOptions& options, int rank, int ranks, bool on_gpu) {
  ASSIGN_OR_RETURN(Model model, options.dummy_weights ? DeclareModel(options, rank, ranks, on_gpu)
                                                      : DeclareStoredModel(options, rank, ranks, on_gpu));
  if (const std::set<WeightFormat> packed = PackedFormats(*model.table); !packed.empty()) {
    const char* source = options.dummy_weights ? "quantization_config says" : "in the checkpoint";
    LogInfo("Packed weights: ", NamesOfPacked(packed), ", as ",
            model.table->quantises_on_load() ? "--quantization asks" : source,
            "; floats that are pushed for them are quantised");
  }
  return model;
}

}  // namespace moiety
