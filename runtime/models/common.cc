// The parts of config.json that most families spell alike.
#include <algorithm>
#include <cmath>

#include "runtime/models/families.h"

namespace moiety {
namespace {

constexpr int kMostLayers = 4096;
constexpr int kMostExperts = 1024;
constexpr int kMostTaps = 8;
constexpr int kMostRecurrentHeads = 512;
constexpr int kWidestRecurrentHead = 256;
constexpr int64_t kWidestMatrix = 1 << 17;  // Far beyond any real model.

}  // namespace

void LimitWidth(ConfigReader& reader, const std::string& key, int64_t width) {
  reader.Require(width <= kWidestMatrix, key,
                 absl::StrCat("that makes a matrix ", width, " wide, and at most ", kWidestMatrix, " is supported"));
}

bool IsStoredInBf16(ConfigReader& reader) {
  return reader.Text(reader.Has("dtype") ? "dtype" : "torch_dtype", "") == "bfloat16";
}

ModelConfig ReadBasics(ConfigReader& reader, double default_eps, const char* eps_key,
                       std::optional<int> default_layers) {
  reader.OneOf("hidden_act", {"silu", "swish"});
  reader.Require(!reader.Has("is_causal") || reader.Flag("is_causal", true), "is_causal",
                 "only causal attention is supported");
  reader.Require(reader.Section("per_layer_config").Keys().empty(), "per_layer_config", "it is not supported");
  reader.OneOf("transformers_weights", {"model.safetensors", "model.safetensors.index.json"});
  ModelConfig config;
  config.hidden = reader.Count("hidden_size");
  LimitWidth(reader, "hidden_size", config.hidden);
  config.vocab = reader.Count("vocab_size");
  config.max_positions = reader.Count("max_position_embeddings");
  config.eps = static_cast<float>(reader.Positive(eps_key, default_eps));
  config.tied_embeddings = reader.Flag("tie_word_embeddings", false);
  config.stored_in_bf16 = IsStoredInBf16(reader);
  config.eos_token_ids = reader.Numbers("eos_token_id");
  const int layers = reader.Count("num_hidden_layers", default_layers);
  reader.Require(layers <= kMostLayers, "num_hidden_layers", absl::StrCat("at most ", kMostLayers, " are supported"));
  config.layers.resize(std::min(layers, kMostLayers));
  return config;
}

ConfigReader ReadTextSection(ConfigReader& wrapper) {
  wrapper.Require(wrapper.Has(kTextConfig), kTextConfig, "it must hold the config of the text model");
  return wrapper.Section(kTextConfig);
}

void ReadWrapperKeys(ConfigReader& wrapper, ConfigReader& text, bool tied_by_default, ModelConfig& config) {
  // The head belongs to the wrapper, so the wrapper's key decides.
  text.Require(!text.Overridden("tie_word_embeddings"), "tie_word_embeddings",
               "only the key outside text_config counts");
  config.tied_embeddings = wrapper.Flag("tie_word_embeddings", tied_by_default);
  config.stored_in_bf16 |= IsStoredInBf16(wrapper);
  if (config.eos_token_ids.empty() || wrapper.Overridden("eos_token_id"))
    config.eos_token_ids = wrapper.Numbers("eos_token_id");
}

GqaConfig ReadGqa(ConfigReader& reader, const ModelConfig& config, const GqaDefaults& defaults) {
  GqaConfig attention;
  attention.heads = reader.Count("num_attention_heads");
  const bool own_default = defaults.kv_heads > 0 && !reader.IsNull("num_key_value_heads");
  attention.kv_heads = reader.Count("num_key_value_heads", own_default ? defaults.kv_heads : attention.heads);
  reader.Require(attention.heads % attention.kv_heads == 0, "num_key_value_heads",
                 "it must divide num_attention_heads");
  attention.head_dim =
      reader.Count("head_dim", defaults.head_dim > 0 ? defaults.head_dim : config.hidden / attention.heads);
  reader.Require(attention.head_dim > 0 && attention.head_dim % 2 == 0 && attention.head_dim <= kWidestHead, "head_dim",
                 absl::StrCat("a head's width must be even, and at most ", kWidestHead));
  LimitWidth(reader, "num_attention_heads", int64_t{attention.heads} * attention.head_dim);
  attention.scale = static_cast<float>(1 / std::sqrt(attention.head_dim));
  attention.qkv_bias = attention.output_bias = reader.Flag("attention_bias", false);
  if (!defaults.rotary) return attention;
  attention.rope = ReadRope(reader, std::min(attention.head_dim, kWidestHead), defaults.rope_theta,
                            config.max_positions, defaults.rotary_factor)
                       .rope;
  return attention;
}

MlpConfig ReadMlp(ConfigReader& reader) {
  const int width = reader.Count("intermediate_size");
  LimitWidth(reader, "intermediate_size", width);
  return {.width = width};
}

MoeConfig ReadExperts(ConfigReader& reader, const std::string& count_key, const std::string& width_key) {
  MoeConfig moe;
  moe.experts = reader.Count(count_key);
  reader.Require(moe.experts <= kMostExperts, count_key, absl::StrCat("at most ", kMostExperts, " are supported"));
  moe.width = reader.Count(width_key);
  LimitWidth(reader, width_key, moe.width);
  moe.rule.top_k = reader.Count("num_experts_per_tok");
  reader.Require(moe.rule.top_k <= moe.experts, "num_experts_per_tok",
                 absl::StrCat("there are only ", moe.experts, " experts"));
  return moe;
}

void ReadSharedMlp(ConfigReader& reader, const std::string& key, MoeConfig& moe) {
  const int width = reader.Count(key);
  LimitWidth(reader, key, width);
  if (width % moe.width == 0 && moe.latent == 0) {
    moe.shared_experts = width / moe.width;
  } else {
    moe.unsliced_shared_width = width;
  }
}

RecurrentSizes ReadRecurrentSizes(ConfigReader& reader, const RecurrentKeys& keys) {
  const auto read = [&reader](const RecurrentKeys::Key& key, int least, int most) {
    const int count = reader.Count(key.first, key.second, least);
    reader.Require(count <= most, key.first, absl::StrCat("at most ", most, " is supported"));
    return count;
  };
  const RecurrentSizes sizes = {.key_heads = read(keys.key_heads, 1, kMostRecurrentHeads),
                                .value_heads = read(keys.value_heads, 1, kMostRecurrentHeads),
                                .key_dim = read(keys.key_dim, 1, kWidestRecurrentHead),
                                .value_dim = read(keys.value_dim, 1, kWidestRecurrentHead),
                                .taps = read(keys.taps, 2, kMostTaps)};
  reader.Require(sizes.value_heads % sizes.key_heads == 0, keys.value_heads.first,
                 "it must be a multiple of " + keys.key_heads.first);
  return sizes;
}

void SetEveryLayer(ModelConfig& config, const LayerConfig& layer) { std::ranges::fill(config.layers, layer); }

}  // namespace moiety
