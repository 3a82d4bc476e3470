// GLM-4.5 to 4.7, which have DeepSeek-V3's experts and draft head. The large models have grouped-query attention that
// rotates half of each head, and GLM-4.7-Flash has latent attention.
#include "runtime/models/families.h"

namespace moiety {
namespace {

constexpr DeepseekV3Defaults kDefaults = {
    .eps = 1e-5, .groups = 1, .top_groups = 1, .dense_layers = 1, .routed_scale = 1};

}  // namespace

ModelConfig ReadGlm4Moe(ConfigReader& reader) {
  ModelConfig config = ReadBasics(reader, kDefaults.eps);
  GqaConfig attention = ReadGqa(reader, config, {.kv_heads = 8, .rotary_factor = 0.5});
  attention.output_bias = false;
  attention.qk_norm = reader.Flag("use_qk_norm", false) ? QkNorm::kPerHead : QkNorm::kNone;
  SetEveryLayer(config, {.attention = attention});
  ReadDeepseekV3Experts(reader, kDefaults, config);
  config.draft = ReadDeepseekV3Draft(reader, config);
  return config;
}

ModelConfig ReadGlm4MoeLite(ConfigReader& reader) {
  DeepseekV3Defaults defaults = kDefaults;
  defaults.routed_scale = 1.8;
  ModelConfig config = ReadLikeDeepseekV3(reader, defaults);
  reader.Either("qk_rope_head_dim", "head_dim");
  reader.Require(reader.Has("mlp_layer_types") || reader.Count("first_k_dense_replace", 1, 0) == 1,
                 "first_k_dense_replace",
                 "transformers ignores it for this family; list the dense layers in mlp_layer_types");
  ReadMlpLayerTypes(reader, config);
  config.draft = ReadDeepseekV3Draft(reader, config);
  return config;
}

}  // namespace moiety
