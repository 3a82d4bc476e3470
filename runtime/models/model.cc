#include "runtime/models/model.h"

#include <algorithm>
#include <filesystem>
#include <map>

#include "core/json.h"
#include "core/log.h"
#include "core/text.h"
#include "runtime/models/describe.h"
#include "runtime/models/drafting.h"
#include "runtime/models/families.h"
#include "runtime/models/quantisation.h"
#include "runtime/weights/loader.h"

namespace moiety {
namespace {

constexpr int kMostRedundantExperts = 4096;
constexpr int64_t kWidestMatrix = 1 << 17;

ModelConfig ReadFamily(ConfigReader& reader) {
  const std::map<std::string, ModelConfig (*)(ConfigReader&)> families = {{"deepseek_v2", ReadDeepseekV2},
                                                                          {"deepseek_v3", ReadDeepseekV3},
                                                                          {"deepseek_v32", ReadDeepseekV32},
                                                                          {"deepseek_v4", ReadDeepseekV4},
                                                                          {"glm_moe_dsa", ReadGlmMoeDsa},
                                                                          {"gpt_oss", ReadGptOss},
                                                                          {"granitemoe", ReadGraniteMoe},
                                                                          {"llama", ReadLlama},
                                                                          {"mixtral", ReadMixtral},
                                                                          {"olmoe", ReadOlmoe},
                                                                          {"qwen3", ReadQwen3},
                                                                          {"qwen3_moe", ReadQwen3Moe}};
  std::vector<std::string> names;
  names.reserve(families.size());
  for (const auto& family : families) names.push_back(family.first);
  reader.Require(reader.Has("model_type"), "model_type", "it must name the model's family");
  const std::string type = reader.OneOf("model_type", names);
  if (!families.contains(type)) return {};
  ModelConfig config = families.at(type)(reader);
  config.model_type = type;
  // Far beyond any real model, and small enough that no count of elements or bytes overflows.
  const AttentionConfig& attention = config.attention;
  const int64_t head_width =
      int64_t{attention.head_dim} + attention.nope_dim + attention.value_dim + config.rope.width();
  const int64_t widest =
      std::max({attention.heads * head_width, int64_t{config.moe.width} * std::max(1, config.moe.shared_experts),
                int64_t{config.hidden}, int64_t{config.mlp_width}, int64_t{attention.latent_dim},
                int64_t{attention.query_latent_dim}});
  reader.Require(
      widest <= kWidestMatrix, "hidden_size",
      absl::StrCat("the config makes a matrix ", widest, " wide, and at most ", kWidestMatrix, " is supported"));
  return config;
}

// Objects merge key by key. Unlike a merge patch, null is a value.
void Override(Json& config, const Json& overrides) {
  for (const auto& [key, value] : overrides.items()) {
    if (value.is_object() && config[key].is_object()) {
      Override(config[key], value);
    } else {
      config[key] = value;
    }
  }
}

StatusOr<Json> ReadObject(const std::string& path) {
  ASSIGN_OR_RETURN(Json json, ReadJsonFile(path));
  if (!json.is_object()) return Invalid(path, " is not a JSON object");
  return json;
}

// Chat models often list their end-of-turn token only there.
Status AddGenerationStops(const std::string& folder, std::vector<int32_t>& eos_token_ids) {
  const std::string path = folder + "/generation_config.json";
  if (std::error_code ignored; !std::filesystem::exists(path, ignored)) return OkStatus();
  ASSIGN_OR_RETURN(const Json json, ReadObject(path));
  Status status;
  for (const int32_t token : ConfigReader(json, status).Numbers("eos_token_id")) {
    if (std::ranges::count(eos_token_ids, token) == 0) eos_token_ids.push_back(token);
  }
  return WithContext(status, path);
}

StatusOr<ModelConfig> ReadModelConfig(const EngineOptions& options, Quantisation& quantisation) {
  RETURN_IF_ERROR(RefuseForeignFiles(options.model));
  if (std::error_code ignored; !std::filesystem::is_directory(options.model, ignored)) {
    return absl::NotFoundError(
        absl::StrCat("--model ", options.model, " is not a folder; fetch a hub model first with `hf download`"));
  }
  std::string source = options.model + "/config.json";
  ASSIGN_OR_RETURN(Json json, ReadObject(source));
  const Json stored = json;
  std::vector<std::string> added_keys;
  if (!options.hf_overrides.empty()) {
    const StatusOr<Json> overrides = ParseJson(options.hf_overrides);
    RETURN_IF_ERROR(WithContext(overrides.status(), "--hf-overrides"));
    if (!overrides->is_object()) return Invalid("--hf-overrides must be a JSON object");
    for (const auto& item : overrides->items()) {
      if (!json.contains(item.key())) added_keys.push_back(item.key());
    }
    Override(json, *overrides);
    source += " with --hf-overrides";
  }
  Status status;
  ConfigReader reader(json, status, "", &stored);
  quantisation = ReadQuantisation(reader);
  ModelConfig config = ReadFamily(reader);
  RETURN_IF_ERROR(WithContext(status, source));
  const std::vector<std::string> known = reader.Asked();
  for (const std::string& key : added_keys) {
    if (std::ranges::count(known, key) > 0) continue;
    return Invalid("--hf-overrides sets ", Quoted(key), ", which means nothing to a ", config.model_type, " model",
                   DidYouMean(key, known));
  }
  RETURN_IF_ERROR(AddGenerationStops(options.model, config.eos_token_ids));
  return config;
}

StatusOr<DType> ChooseDType(DTypeChoice choice, const ModelConfig& config, bool on_gpu) {
  if (on_gpu && choice == DTypeChoice::kFloat32)
    return Invalid("--dtype float32 runs only on the CPU; add --device cpu");
  const bool bf16 = choice == DTypeChoice::kAuto ? on_gpu || config.stored_in_bf16 : choice == DTypeChoice::kBfloat16;
  return bf16 ? DType::kBF16 : DType::kF32;
}

StatusOr<Placement> PlaceExperts(const EngineOptions& options, const ModelConfig& config, const Topology& topology,
                                 bool shared_pool) {
  const bool has_experts = std::ranges::any_of(config.layers, &LayerConfig::moe);
  if (options.mix_placement && (!has_experts || config.moe.shared_experts == 0)) {
    return Invalid("--mix-placement needs a model with shared experts, and this ", config.model_type, " has none");
  }
  if (options.num_redundant_experts < 0 || options.num_redundant_experts > kMostRedundantExperts) {
    return Invalid("--num-redundant-experts must be from 0 to ", kMostRedundantExperts);
  }
  if (options.num_redundant_experts > 0 || !options.expert_map.empty()) {
    const char* flag = options.expert_map.empty() ? "--num-redundant-experts" : "--expert-map";
    if (!has_experts) return Invalid(flag, " needs a model with experts");
    if (!topology.expert_parallel) return Invalid(flag, " needs --enable-expert-parallel");
  }
  if (!has_experts) return Placement{};

  PlacementShape shape{.shared_experts = options.mix_placement ? config.moe.shared_experts : 0,
                       .ranks = topology.ep_size(),
                       .shared_pool = shared_pool};
  shape.experts = config.moe.experts + shape.shared_experts;
  shape.slots = static_cast<int>(RoundUp(shape.experts - shape.pooled() + options.num_redundant_experts, shape.ranks)) +
                shape.pooled() * shape.ranks;
  for (const LayerConfig& layer : config.layers) shape.moe_layers.push_back(layer.moe);
  return (options.num_speculative_tokens > 0 ? PlacementWithDraftHead : InitialPlacement)(shape, options.expert_map);
}

// Fills in the model's table and layers. Returns whether its shared experts need a pool that `placement` lacks.
StatusOr<bool> DeclareLayers(const Topology& topology, Placement placement, const Formats& formats, bool drafting,
                             Model& model) {
  model.table = std::make_unique<ParameterTable>(topology, model.config.renames);
  model.table->placement() = std::move(placement);
  Builder builder(model.config, model.weight_dtype, formats, *model.table);
  model.decoder = std::make_unique<Decoder>(builder);
  if (drafting) model.draft_head = DeclareDraftHead(builder, *model.decoder);
  RETURN_IF_ERROR(builder.status());
  model.caches = builder.caches();
  return builder.needs_pool();
}

std::set<WeightFormat> PackedFormats(const ParameterTable& table) {
  std::set<WeightFormat> formats;
  for (const Storage& storage : table.storages()) {
    if (storage.weight.packed()) formats.insert(storage.weight.format());
  }
  return formats;
}

StatusOr<Model> DeclareStoredModel(const EngineOptions& options, int rank, int ranks, bool on_gpu) {
  StatusOr<TensorSet> checkpoint = OpenShardedSafetensors(options.model, "model");
  // A fault in the config explains more than missing files do.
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
  Model model;
  Quantisation quantisation;
  ASSIGN_OR_RETURN(model.config, ReadModelConfig(options, quantisation));
  if (options.num_speculative_tokens > 0) RETURN_IF_ERROR(CheckDraftHead(model.config, checkpoint));
  ASSIGN_OR_RETURN(model.weight_dtype, ChooseDType(options.dtype, model.config, on_gpu));
  ASSIGN_OR_RETURN(const Formats formats, Formats::Make(std::move(quantisation), checkpoint, model.config.renames));
  const auto declare = [&](const EngineOptions& flags, bool shared_pool) -> StatusOr<bool> {
    ASSIGN_OR_RETURN(Placement placement, PlaceExperts(flags, model.config, topology, shared_pool));
    return DeclareLayers(topology, std::move(placement), formats, flags.num_speculative_tokens > 0, model);
  };
  // Only the layers know their formats. A map is read once its shape is known.
  bool shared_pool = false;
  if (options.mix_placement) {
    EngineOptions trial = options;
    trial.expert_map.clear();
    ASSIGN_OR_RETURN(shared_pool, declare(trial, false));
  }
  RETURN_IF_ERROR(declare(options, shared_pool).status());
  if (options.fp8_activations && !PackedFormats(*model.table).contains(WeightFormat::kFp8))
    return Invalid("--fp8-activations needs FP8 weights, and this ", model.config.model_type, " has none");
  return model;
}

StatusOr<Model> OpenModel(const EngineOptions& options, int rank, int ranks, bool on_gpu) {
  ASSIGN_OR_RETURN(Model model, options.dummy_weights ? DeclareModel(options, rank, ranks, on_gpu)
                                                      : DeclareStoredModel(options, rank, ranks, on_gpu));
  if (const std::set<WeightFormat> packed = PackedFormats(*model.table); !packed.empty()) {
    LogInfo("Packed weights: ", NamesOfPacked(packed), ", as ",
            options.dummy_weights ? "quantization_config says" : "in the checkpoint",
            "; floats that are pushed for them are quantised");
  }
  return model;
}

StatusOr<ModelDescription> DescribeModel(const EngineOptions& options, int rank, int ranks, bool on_gpu,
                                         const TensorSet* checkpoint) {
  ASSIGN_OR_RETURN(Model model, DeclareModel(options, rank, ranks, on_gpu, checkpoint));
  int64_t cache_bytes = 0;
  for (const CacheSpec& cache : model.caches) {
    if (cache.window == 0)
      cache_bytes += CeilDiv(cache.PageBytes(on_gpu ? DType::kBF16 : DType::kF32), cache.page_tokens());
  }
  return ModelDescription{.model_type = model.config.model_type,
                          .layers = static_cast<int>(model.config.layers.size()),
                          .weight_dtype = model.weight_dtype,
                          .cache_bytes_per_token = cache_bytes,
                          .table = std::move(model.table)};
}

}  // namespace moiety
