// Granite MoE: experts in every layer, and constant multipliers on the embedding, residual, attention and logits.
#include "runtime/models/families.h"

namespace moiety {

ModelConfig ReadGraniteMoe(ConfigReader& reader) {
  ModelConfig config = ReadBasics(reader);
  config.embedding_scale = static_cast<float>(reader.Positive("embedding_multiplier", 1));
  config.residual_scale = static_cast<float>(reader.Positive("residual_multiplier", 1));
  config.logit_scale = static_cast<float>(1 / reader.Positive("logits_scaling", 1));
  GqaConfig attention = ReadGqa(reader, config, {});
  attention.scale = static_cast<float>(reader.Positive("attention_multiplier", 1));
  SetEveryLayer(config, {attention, MoeLayerConfig{}});
  config.moe = ReadExperts(reader, "num_local_experts", "intermediate_size");
  config.moe.rule.normalize = true;  // Granite takes a softmax over the chosen logits, which gives the same weights.
  config.moe.names = {.router = {"block_sparse_moe.router.layer", "block_sparse_moe.router"},
                      .experts = {"block_sparse_moe.experts"},
                      .stacked_gate_up = "block_sparse_moe.input_linear.weight",
                      .stacked_down = "block_sparse_moe.output_linear.weight"};
  return config;
}

}  // namespace moiety
