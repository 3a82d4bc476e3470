// gpt-oss: attention with sinks and alternating sliding windows, and experts with biases and a clamped activation.
#include "runtime/models/families.h"

namespace moiety {

ModelConfig ReadGptOss(ConfigReader& reader) {
  constexpr Activation kClamped = {.limit = 7, .sharpness = 1.702F, .up_offset = 1};
  ModelConfig config = ReadBasics(reader, /*default_eps=*/1e-5);
  GqaConfig attention = ReadGqa(reader, config, {.rope_theta = 1.5e5, .head_dim = 64, .kv_heads = 8});
  reader.Require(reader.Has("rope_parameters") || reader.Has("rope_scaling"), "rope_scaling",
                 "it or rope_parameters must be given, or transformers would assume the released YaRN");
  attention.qkv_bias = attention.output_bias = reader.Flag("attention_bias", true);
  attention.sinks = true;
  const int window = reader.IsNull("sliding_window") ? 0 : reader.Count("sliding_window", 128);
  const std::vector<std::string> types = reader.Texts("layer_types");
  reader.Require(types.empty() || types.size() == config.layers.size(), "layer_types",
                 "it needs an entry for each layer");
  for (int index = 0; index < std::ssize(config.layers); ++index) {
    const bool listed = index < std::ssize(types);
    const bool slides = listed ? types[index] == "sliding_attention" : index % 2 == 0;
    reader.Require(!listed || slides || types[index] == "full_attention", "layer_types",
                   "only sliding_attention and full_attention are supported");
    reader.Require(!slides || window > 0, "sliding_window", "some layers slide");
    attention.window = slides ? window : 0;
    config.layers[index] = {attention, MoeLayerConfig{}};
  }

  MoeConfig& moe = config.moe;
  moe = ReadExperts(reader, reader.Either("num_local_experts", "num_experts"), "intermediate_size");
  reader.Require(reader.Positive("swiglu_limit", kClamped.limit) == kClamped.limit, "swiglu_limit",
                 "transformers, and so every trainer, always clamps at 7");
  moe.rule.normalize = true;  // gpt-oss takes a softmax over the chosen logits, which gives the same weights.
  moe.activation = kClamped;
  moe.router_bias = moe.expert_bias = moe.interleaved = true;
  moe.names.router = {"mlp.router"};
  return config;
}

}  // namespace moiety
