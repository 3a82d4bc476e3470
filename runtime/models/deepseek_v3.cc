// DeepSeek-V3: DeepSeek-V2 with sigmoid routing, a correction bias and a multi-token prediction head. Kimi K2 is one.
#include <algorithm>

#include "runtime/models/families.h"

namespace moiety {

void ReadDeepseekV3Router(ConfigReader& reader, int groups, int top_groups, MoeConfig& moe) {
  reader.OneOf("scoring_func", {"sigmoid"});
  reader.OneOf("topk_method", {"noaux_tc"});
  moe.correction_bias = true;
  moe.rule.score = RouterScore::kSigmoid;
  moe.rule.normalize = reader.Flag("norm_topk_prob", true);
  ReadExpertGroups(reader, groups, top_groups, moe);
}

void ReadDeepseekV3Experts(ConfigReader& reader, const DeepseekV3Defaults& defaults, ModelConfig& config) {
  ReadDeepseekExperts(
      reader, {.shared_experts = 1, .dense_layers = defaults.dense_layers, .routed_scale = defaults.routed_scale},
      config);
  ReadDeepseekV3Router(reader, defaults.groups, defaults.top_groups, config.moe);
}

void ReadMlpLayerTypes(ConfigReader& reader, ModelConfig& config) {
  const MlpConfig mlp = ReadMlp(reader);
  const std::string key = "mlp_layer_types";
  const std::vector<std::string> types = reader.Texts(key);
  reader.Require(!reader.Has(key) || types.size() >= config.layers.size(), key, "it must name every layer");
  for (size_t index = 0; index < std::min(types.size(), config.layers.size()); ++index) {
    reader.Require(types[index] == "dense" || types[index] == "sparse", key,
                   R"(each layer must be "dense" or "sparse")");
    config.layers[index].feed_forward = types[index] == "dense" ? FeedForwardConfig(mlp) : MoeLayerConfig{};
  }
}

ModelConfig ReadLikeDeepseekV3(ConfigReader& reader, const DeepseekV3Defaults& defaults) {
  ModelConfig config = ReadBasics(reader, defaults.eps);
  MlaConfig attention = ReadMla(reader, config);
  if (!reader.Flag("rope_interleave", true)) attention.rope.pairing = RopePairing::kHalfSplit;
  SetEveryLayer(config, {.attention = attention});
  ReadDeepseekV3Experts(reader, defaults, config);
  return config;
}

DraftConfig ReadDeepseekV3Draft(ConfigReader& reader, const ModelConfig& config) {
  const size_t layers = config.layers.size();
  const size_t heads = reader.Count(reader.Either("num_nextn_predict_layers", "num_mtp_layers"), 1, 0);
  DraftConfig draft;
  for (size_t index = 0; index < std::min(heads, layers); ++index) {
    // transformers saves a count of 1 whether or not there is a head. Only the head's input projection tells its
    // tensors from those of a layer that the config leaves out by mistake.
    const std::string prefix = config.LayerPrefix(layers + index);
    draft.stored.push_back({prefix, "the multi-token prediction head", prefix + "eh_proj.weight"});
  }
  if (heads == 0) return draft;
  LayerConfig layer = config.layers.front();
  if (std::ranges::any_of(config.layers, &LayerConfig::has_experts)) layer.feed_forward = MoeLayerConfig{};
  draft.head = DraftHeadConfig{.prefix = config.LayerPrefix(layers),
                               .input = ConcatenatedDraftInput{"eh_proj"},
                               .layer = std::move(layer),
                               .token_norm = "enorm",
                               .state_norm = "hnorm",
                               .final_norm = "shared_head.norm",
                               .vocabulary_copies = {"embed_tokens.weight", "shared_head.head.weight"}};
  return draft;
}

ModelConfig ReadDeepseekV3(ConfigReader& reader) {
  ModelConfig config = ReadLikeDeepseekV3(reader, {});
  config.draft = ReadDeepseekV3Draft(reader, config);
  return config;
}

}  // namespace moiety
