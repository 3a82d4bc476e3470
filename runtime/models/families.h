// The model families. Each turns its config.json into a ModelConfig; absent keys take transformers' defaults.
#pragma once

#include "runtime/layers/config.h"
#include "runtime/models/config_reader.h"

namespace moiety {

ModelConfig ReadDeepseekV2(ConfigReader& reader);
ModelConfig ReadDeepseekV3(ConfigReader& reader);
ModelConfig ReadDeepseekV32(ConfigReader& reader);
ModelConfig ReadDeepseekV4(ConfigReader& reader);
ModelConfig ReadGlmMoeDsa(ConfigReader& reader);
ModelConfig ReadGptOss(ConfigReader& reader);
ModelConfig ReadGraniteMoe(ConfigReader& reader);
ModelConfig ReadLlama(ConfigReader& reader);
ModelConfig ReadMixtral(ConfigReader& reader);
ModelConfig ReadOlmoe(ConfigReader& reader);
ModelConfig ReadQwen3(ConfigReader& reader);
ModelConfig ReadQwen3Moe(ConfigReader& reader);

// Parts that families share.

struct FamilyDefaults {
  double eps = 1e-6;
  double rope_theta = 1e4;
  int head_dim = 0;  // 0: hidden_size / num_attention_heads.
  int kv_heads = 0;  // 0: num_attention_heads.
  bool has_dense_mlp = true;
};

// Sizes, norms, and layers without experts; no attention.
ModelConfig ReadBasics(ConfigReader& reader, const FamilyDefaults& defaults);
// The same, with grouped-query attention and its rope.
ModelConfig ReadGroupedQueryModel(ConfigReader& reader, const FamilyDefaults& defaults);
// Gives every layer experts, chosen by a softmax.
void ReadExperts(ConfigReader& reader, const std::string& count_key, const std::string& width_key, ModelConfig& config);

struct DeepseekDefaults {
  const char* count_key = "num_local_experts";  // Besides n_routed_experts.
  int shared_experts = 0;
  int dense_layers = 0;
  double routed_scale = 1;
};

// With its rope, which pairs adjacent channels.
void ReadLatentAttention(ConfigReader& reader, ModelConfig& config);
// Dense layers first, then layers with routed and shared experts.
void ReadDeepseekExperts(ConfigReader& reader, const DeepseekDefaults& defaults, ModelConfig& config);
// n_group and topk_group; one without a default is required.
void ReadExpertGroups(ConfigReader& reader, std::optional<int> groups, std::optional<int> top_groups, MoeConfig& moe);

struct DeepseekV3Defaults {
  double eps = 1e-6;
  int groups = 8;
  int top_groups = 4;
};
ModelConfig ReadLikeDeepseekV3(ConfigReader& reader, const DeepseekV3Defaults& defaults);

struct RopeReading {
  RopeConfig rope;
  double latent_softmax_factor = 1;  // YaRN's m(mscale_all_dim) squared.
};
// From rope_parameters, or from rope_theta and rope_scaling.
RopeReading ReadRope(ConfigReader& reader, int width, double default_theta, int max_positions);
// With the scaling that one section gives.
RopeReading ReadScaledRope(ConfigReader& reader, ConfigReader& section, int width, double theta, int max_positions);

}  // namespace moiety
