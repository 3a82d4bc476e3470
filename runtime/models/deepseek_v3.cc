#include <algorithm>

#include "runtime/models/families.h"

namespace moiety {

ModelConfig ReadDeepseekV3(ConfigReader& reader) { return ReadLikeDeepseekV3(reader, {}); }

ModelConfig ReadLikeDeepseekV3(ConfigReader& reader, const DeepseekV3Defaults& defaults) {
  ModelConfig config = ReadBasics(reader, {.eps = defaults.eps});
  ReadLatentAttention(reader, config);
  if (!reader.Flag("rope_interleave", true)) config.rope.pairing = RopePairing::kHalfSplit;
  ReadDeepseekExperts(reader, {.shared_experts = 1, .dense_layers = 3, .routed_scale = 2.5}, config);
  reader.OneOf("scoring_func", {"sigmoid"});
  reader.OneOf("topk_method", {"noaux_tc"});
  MoeConfig& moe = config.moe;
  moe.correction_bias = true;
  moe.rule.score = RouterScore::kSigmoid;
  moe.rule.normalize = reader.Flag("norm_topk_prob", true);
  ReadExpertGroups(reader, defaults.groups, defaults.top_groups, moe);
  const int draft_layers = reader.Count(reader.Either("num_nextn_predict_layers", "num_mtp_layers"), 1, 0);
  config.draft_layers = std::min(draft_layers, static_cast<int>(config.layers.size()));
  return config;
}

}  // namespace moiety
