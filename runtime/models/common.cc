#include <cmath>

#include "runtime/models/families.h"

namespace moiety {
namespace {

constexpr int kMostLayers = 4096;
constexpr int kMostExperts = 1024;

}  // namespace

ModelConfig ReadBasics(ConfigReader& reader, const FamilyDefaults& defaults) {
  reader.OneOf("hidden_act", {"silu", "swish"});
  reader.Require(!reader.Has("is_causal") || reader.Flag("is_causal", true), "is_causal",
                 "only causal attention is supported");
  reader.Require(reader.Section("per_layer_config").Keys().empty(), "per_layer_config", "it is not supported");
  reader.OneOf("transformers_weights", {"model.safetensors", "model.safetensors.index.json"});
  ModelConfig config;
  config.hidden = reader.Count("hidden_size");
  config.vocab = reader.Count("vocab_size");
  config.max_positions = reader.Count("max_position_embeddings");
  config.eps = static_cast<float>(reader.Positive("rms_norm_eps", defaults.eps));
  config.tied_embeddings = reader.Flag("tie_word_embeddings", false);
  config.stored_in_bf16 = reader.Text(reader.Has("dtype") ? "dtype" : "torch_dtype", "") == "bfloat16";
  config.eos_token_ids = reader.Numbers("eos_token_id");
  if (defaults.has_dense_mlp) config.mlp_width = reader.Count("intermediate_size");
  config.attention.heads = reader.Count("num_attention_heads");
  const int layers = reader.Count("num_hidden_layers");
  reader.Require(layers <= kMostLayers, "num_hidden_layers", absl::StrCat("at most ", kMostLayers, " are supported"));
  config.layers.resize(std::min(layers, kMostLayers));
  return config;
}

ModelConfig ReadGroupedQueryModel(ConfigReader& reader, const FamilyDefaults& defaults) {
  ModelConfig config = ReadBasics(reader, defaults);
  AttentionConfig& attention = config.attention;
  const bool own_default = defaults.kv_heads > 0 && !reader.IsNull("num_key_value_heads");
  attention.kv_heads = reader.Count("num_key_value_heads", own_default ? defaults.kv_heads : attention.heads);
  reader.Require(attention.heads % attention.kv_heads == 0, "num_key_value_heads",
                 "it must divide num_attention_heads");
  attention.head_dim =
      reader.Count("head_dim", defaults.head_dim > 0 ? defaults.head_dim : config.hidden / attention.heads);
  reader.Require(attention.head_dim > 0 && attention.head_dim % 2 == 0, "head_dim", "a head's width must be even");
  attention.scale = static_cast<float>(1 / std::sqrt(attention.head_dim));
  attention.bias = reader.Flag("attention_bias", false);
  config.rope = ReadRope(reader, attention.head_dim, defaults.rope_theta, config.max_positions).rope;
  return config;
}

void ReadExperts(ConfigReader& reader, const std::string& count_key, const std::string& width_key,
                 ModelConfig& config) {
  MoeConfig& moe = config.moe;
  moe.experts = reader.Count(count_key);
  reader.Require(moe.experts <= kMostExperts, count_key, absl::StrCat("at most ", kMostExperts, " are supported"));
  moe.width = reader.Count(width_key);
  moe.rule.top_k = reader.Count("num_experts_per_tok");
  reader.Require(moe.rule.top_k <= moe.experts, "num_experts_per_tok",
                 absl::StrCat("there are only ", moe.experts, " experts"));
  for (LayerConfig& layer : config.layers) layer.moe = true;
}

}  // namespace moiety
