// Qwen2 and Qwen2.5: Llama with biases on Q, K and V, and optional sliding windows in the later layers.
#include "runtime/models/families.h"

namespace moiety {

int ReadQwenWindow(ConfigReader& reader) {
  constexpr int kDefaultWindow = 4096;
  if (!reader.Flag("use_sliding_window", false) || reader.IsNull("sliding_window")) return 0;
  return reader.Count("sliding_window", kDefaultWindow);
}

void ReadQwenDenseLayers(ConfigReader& reader, GqaConfig attention, ModelConfig& config) {
  const MlpConfig mlp = ReadMlp(reader);
  const int window = ReadQwenWindow(reader);
  const int first_sliding = reader.Count("max_window_layers", 28, 0);
  const std::vector<std::string> types = reader.Texts("layer_types");
  reader.Require(types.empty() || types.size() == config.layers.size(), "layer_types",
                 "it needs an entry for each layer");
  for (int index = 0; index < std::ssize(config.layers); ++index) {
    bool slides = index >= first_sliding;
    if (index < std::ssize(types)) {
      slides = types[index] == "sliding_attention" && window > 0;
      reader.Require(slides || types[index] == "full_attention", "layer_types",
                     "only full_attention, and with use_sliding_window also sliding_attention, are supported");
    }
    attention.window = slides ? window : 0;
    config.layers[index] = {attention, mlp};
  }
}

ModelConfig ReadQwen2(ConfigReader& reader) {
  ModelConfig config = ReadBasics(reader);
  GqaConfig attention = ReadGqa(reader, config, {.kv_heads = 32});
  reader.Require(reader.Flag("attention_bias", true), "attention_bias", "Qwen2 always has biases on Q, K and V");
  attention.qkv_bias = true;
  attention.output_bias = false;
  reader.Require(!reader.Has("dual_chunk_attention_config"), "dual_chunk_attention_config",
                 "dual chunk attention is not supported; remove the key to attend as transformers does");
  ReadQwenDenseLayers(reader, attention, config);
  return config;
}

}  // namespace moiety
