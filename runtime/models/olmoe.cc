// OLMoE: queries and keys are normalised across all heads, and every layer has experts.
#include "runtime/models/families.h"

namespace moiety {

ModelConfig ReadOlmoe(ConfigReader& reader) {
  ModelConfig config = ReadBasics(reader, /*default_eps=*/1e-5);
  GqaConfig attention = ReadGqa(reader, config, {});
  attention.qk_norm = QkNorm::kAllHeads;
  attention.clip = static_cast<float>(reader.Positive("clip_qkv", 0));
  SetEveryLayer(config, {attention, MoeLayerConfig{}});
  config.moe = ReadExperts(reader, reader.Either("num_experts", "num_local_experts"), "intermediate_size");
  config.moe.rule.normalize = reader.Flag("norm_topk_prob", false);
  return config;
}

}  // namespace moiety
