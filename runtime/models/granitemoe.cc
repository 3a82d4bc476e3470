#include "runtime/models/families.h"

namespace moiety {

ModelConfig ReadGraniteMoe(ConfigReader& reader) {
  ModelConfig config = ReadGroupedQueryModel(reader, {});
  config.embedding_scale = static_cast<float>(reader.Positive("embedding_multiplier", 1));
  config.residual_scale = static_cast<float>(reader.Positive("residual_multiplier", 1));
  config.attention.scale = static_cast<float>(reader.Positive("attention_multiplier", 1));
  config.logit_scale = static_cast<float>(1 / reader.Positive("logits_scaling", 1));
  ReadExperts(reader, "num_local_experts", "intermediate_size", config);
  config.moe.rule.normalize = true;  // The same as a softmax over the chosen logits.
  config.moe.names = {.router = {"block_sparse_moe.router.layer", "block_sparse_moe.router"},
                      .experts = {"block_sparse_moe.experts"},
                      .stacked_gate_up = "block_sparse_moe.input_linear.weight",
                      .stacked_down = "block_sparse_moe.output_linear.weight"};
  return config;
}

}  // namespace moiety
