// Qwen3, dense and with experts: grouped-query attention whose queries and keys are normalised head by head.
#include <algorithm>

#include "runtime/models/families.h"

namespace moiety {
namespace {

int ReadWindow(ConfigReader& reader) {
  constexpr int kDefaultWindow = 4096;
  if (!reader.Flag("use_sliding_window", false) || reader.IsNull("sliding_window")) return 0;
  return reader.Count("sliding_window", kDefaultWindow);
}

}  // namespace

ModelConfig ReadQwen3(ConfigReader& reader) {
  ModelConfig config = ReadBasics(reader);
  const MlpConfig mlp = ReadMlp(reader);
  GqaConfig attention = ReadGqa(reader, config, {.head_dim = 128, .kv_heads = 32});
  attention.qk_norm = QkNorm::kPerHead;
  const int window = ReadWindow(reader);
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
  return config;
}

ModelConfig ReadQwen3Moe(ConfigReader& reader) {
  ModelConfig config = ReadBasics(reader);
  const MlpConfig mlp = ReadMlp(reader);
  GqaConfig attention = ReadGqa(reader, config, {.kv_heads = 4});
  attention.qk_norm = QkNorm::kPerHead;
  attention.window = ReadWindow(reader);
  SetEveryLayer(config, {attention, MoeLayerConfig{}});
  config.moe = ReadExperts(reader, reader.Either("num_experts", "num_local_experts"), "moe_intermediate_size");
  config.moe.rule.normalize = reader.Flag("norm_topk_prob", false);
  const int step = reader.Count("decoder_sparse_step", 1);
  const std::vector<int32_t> dense = reader.Numbers("mlp_only_layers");
  for (int index = 0; index < std::ssize(config.layers); ++index) {
    if ((index + 1) % step != 0 || std::ranges::count(dense, index) > 0) config.layers[index].feed_forward = mlp;
  }
  return config;
}

}  // namespace moiety
