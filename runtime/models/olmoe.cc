#include "runtime/models/families.h"

namespace moiety {

ModelConfig ReadOlmoe(ConfigReader& reader) {
  ModelConfig config = ReadGroupedQueryModel(reader, {.eps = 1e-5});
  config.attention.qk_norm = QkNorm::kAllHeads;
  config.attention.clip = static_cast<float>(reader.Positive("clip_qkv", 0));
  ReadExperts(reader, reader.Either("num_experts", "num_local_experts"), "intermediate_size", config);
  config.moe.rule.normalize = reader.Flag("norm_topk_prob", false);
  return config;
}

}  // namespace moiety
