// DeepSeek-V2: latent attention, and shared experts beside the routed ones. Its successors reuse these readers.
#include <algorithm>
#include <cmath>

#include "runtime/models/families.h"

namespace moiety {

MlaConfig ReadMla(ConfigReader& reader, const ModelConfig& config) {
  MlaConfig attention;
  attention.heads = reader.Count("num_attention_heads");
  reader.Require(reader.Count("num_key_value_heads", attention.heads) == attention.heads, "num_key_value_heads",
                 "latent attention needs it to equal num_attention_heads");
  attention.bias = reader.Flag("attention_bias", false);
  attention.latent_dim = reader.Count("kv_lora_rank");
  attention.query_latent_dim = reader.IsNull("q_lora_rank") ? 0 : reader.Count("q_lora_rank");
  attention.nope_dim = reader.Count("qk_nope_head_dim");
  attention.value_dim = reader.Count("v_head_dim");
  // transformers builds the norms of the two latents with an epsilon of 1e-6, whatever rms_norm_eps says. The key
  // latent_norm_eps is Moiety's own, for trainers that use another value.
  attention.latent_eps = static_cast<float>(reader.Positive("latent_norm_eps", 1e-6));
  const int rope_width = reader.Count("qk_rope_head_dim");
  reader.Require(rope_width % 2 == 0 && rope_width <= kWidestHead, "qk_rope_head_dim",
                 absl::StrCat("it must be even, and at most ", kWidestHead));
  LimitWidth(reader, "kv_lora_rank", attention.latent_dim);
  LimitWidth(reader, "q_lora_rank", attention.query_latent_dim);
  LimitWidth(reader, "num_attention_heads",
             attention.heads * (int64_t{attention.nope_dim} + attention.value_dim + rope_width));
  RopeReading reading = ReadRope(reader, std::min(rope_width, kWidestHead), kUsualRopeTheta, config.max_positions);
  attention.scale = static_cast<float>(reading.latent_softmax_factor / std::sqrt(attention.nope_dim + rope_width));
  attention.rope = std::move(reading.rope);
  attention.rope.pairing = RopePairing::kAdjacent;
  return attention;
}

void ReadDeepseekExperts(ConfigReader& reader, const DeepseekDefaults& defaults, ModelConfig& config) {
  MoeConfig& moe = config.moe;
  moe = ReadExperts(reader, reader.Either("n_routed_experts", defaults.count_key), "moe_intermediate_size");
  moe.shared_experts = reader.Count("n_shared_experts", defaults.shared_experts);
  LimitWidth(reader, "n_shared_experts", int64_t{moe.width} * moe.shared_experts);
  moe.rule.scale = static_cast<float>(reader.Positive("routed_scaling_factor", defaults.routed_scale));
  reader.Require(reader.Count("moe_layer_freq", 1) == 1, "moe_layer_freq", "only 1 is supported");
  const MlpConfig mlp = ReadMlp(reader);
  const int dense_layers = reader.Count("first_k_dense_replace", defaults.dense_layers, 0);
  for (int index = 0; index < std::ssize(config.layers); ++index) {
    config.layers[index].feed_forward = index < dense_layers ? FeedForwardConfig(mlp) : MoeLayerConfig{};
  }
}

void ReadExpertGroups(ConfigReader& reader, std::optional<int> groups, std::optional<int> top_groups, MoeConfig& moe) {
  RouterRule& rule = moe.rule;
  rule.groups = reader.Count("n_group", groups);
  rule.top_groups = reader.Count("topk_group", top_groups);
  const int group_size = moe.experts / rule.groups;
  reader.Require(moe.experts % rule.groups == 0 && group_size >= 2, "n_group",
                 "it must divide the experts into groups of two or more");
  reader.Require(rule.top_groups <= rule.groups && rule.top_groups * group_size >= rule.top_k, "topk_group",
                 "it must be at most n_group, and leave num_experts_per_tok experts to choose from");
}

ModelConfig ReadDeepseekV2(ConfigReader& reader) {
  ModelConfig config = ReadBasics(reader);
  SetEveryLayer(config, {.attention = ReadMla(reader, config)});
  ReadDeepseekExperts(reader, {.count_key = "num_experts", .shared_experts = 2}, config);
  reader.Require(!reader.Flag("mlp_bias", false), "mlp_bias", "it is not supported");
  reader.OneOf("scoring_func", {"softmax"});
  reader.Require(!reader.Flag("norm_topk_prob", false), "norm_topk_prob",
                 "transformers ignores it and DeepSeek's own code does not, so the result is undefined");
  if (reader.OneOf("topk_method", {"greedy", "group_limited_greedy"}) == "group_limited_greedy") {
    ReadExpertGroups(reader, {}, {}, config.moe);
    config.moe.rule.group_score = GroupScore::kBest;
  }
  return config;
}

}  // namespace moiety
