// Mixtral: grouped-query attention with an optional sliding window, and experts in every layer.
#include "runtime/models/families.h"

namespace moiety {

MoeNames MixtralNames() {
  return {.router = {"block_sparse_moe.gate", "mlp.gate"},
          .experts = {"block_sparse_moe.experts", "mlp.experts"},
          .gate = {"w1", "gate_proj"},
          .up = {"w3", "up_proj"},
          .down = {"w2", "down_proj"}};
}

ModelConfig ReadMixtral(ConfigReader& reader) {
  ModelConfig config = ReadBasics(reader, /*default_eps=*/1e-5);
  GqaConfig attention = ReadGqa(reader, config, {.rope_theta = 1e6, .kv_heads = 8});
  reader.Require(!attention.qkv_bias, "attention_bias", "Mixtral has no biases");
  attention.window = reader.Count("sliding_window", 0);
  SetEveryLayer(config, {attention, MoeLayerConfig{}});
  config.moe = ReadExperts(reader, reader.Either("num_local_experts", "num_experts"), "intermediate_size");
  config.moe.rule.normalize = true;
  config.moe.names = MixtralNames();
  return config;
}

}  // namespace moiety
