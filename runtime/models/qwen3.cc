// Qwen3, dense and with experts: grouped-query attention whose queries and keys are normalised head by head.
#include <algorithm>

#include "runtime/models/families.h"

namespace moiety {

void ReadQwenSparseLayers(ConfigReader& reader, ModelConfig& config) {
  const MlpConfig mlp = ReadMlp(reader);
  const int step = reader.Count("decoder_sparse_step", 1);
  const std::vector<int32_t> dense = reader.Numbers("mlp_only_layers");
  for (int index = 0; index < std::ssize(config.layers); ++index) {
    if ((index + 1) % step != 0 || std::ranges::count(dense, index) > 0) config.layers[index].feed_forward = mlp;
  }
}

ModelConfig ReadQwen3(ConfigReader& reader) {
  ModelConfig config = ReadBasics(reader);
  GqaConfig attention = ReadGqa(reader, config, {.head_dim = 128, .kv_heads = 32});
  attention.qk_norm = QkNorm::kPerHead;
  ReadQwenDenseLayers(reader, attention, config);
  return config;
}

ModelConfig ReadQwen3Moe(ConfigReader& reader) {
  ModelConfig config = ReadBasics(reader);
  GqaConfig attention = ReadGqa(reader, config, {.kv_heads = 4});
  attention.qk_norm = QkNorm::kPerHead;
  attention.window = ReadQwenWindow(reader);
  SetEveryLayer(config, {attention, MoeLayerConfig{}});
  config.moe = ReadExperts(reader, reader.Either("num_experts", "num_local_experts"), "moe_intermediate_size");
  config.moe.rule.normalize = reader.Flag("norm_topk_prob", false);
  ReadQwenSparseLayers(reader, config);
  return config;
}

}  // namespace moiety
