// The model families. Each has a function that turns its config.json into a ModelConfig, and in which a key that is
// absent takes transformers' default. To add a family, write such a function and list it in families.cc.
#pragma once

#include <optional>
#include <string>
#include <utility>

#include "runtime/layers/config.h"
#include "runtime/models/config_reader.h"

namespace moiety {

// Calls the function of the family that "model_type" names. The result is meaningless if the reader recorded an error.
ModelConfig ReadModelConfig(ConfigReader& reader);

ModelConfig ReadDeepseekV2(ConfigReader& reader);
ModelConfig ReadDeepseekV3(ConfigReader& reader);
ModelConfig ReadDeepseekV32(ConfigReader& reader);
ModelConfig ReadDeepseekV4(ConfigReader& reader);
ModelConfig ReadGlm4Moe(ConfigReader& reader);
ModelConfig ReadGlm4MoeLite(ConfigReader& reader);
ModelConfig ReadGlmMoeDsa(ConfigReader& reader);
ModelConfig ReadGptOss(ConfigReader& reader);
ModelConfig ReadGraniteMoe(ConfigReader& reader);
ModelConfig ReadKimiK25(ConfigReader& reader);
ModelConfig ReadLlama(ConfigReader& reader);
ModelConfig ReadMinimaxM2(ConfigReader& reader);
ModelConfig ReadMistral(ConfigReader& reader);
ModelConfig ReadMixtral(ConfigReader& reader);
ModelConfig ReadNemotronH(ConfigReader& reader);
ModelConfig ReadOlmoe(ConfigReader& reader);
ModelConfig ReadQwen2(ConfigReader& reader);
ModelConfig ReadQwen3(ConfigReader& reader);
ModelConfig ReadQwen35(ConfigReader& reader);
ModelConfig ReadQwen35Moe(ConfigReader& reader);
ModelConfig ReadQwen35MoeText(ConfigReader& reader);
ModelConfig ReadQwen35Text(ConfigReader& reader);
ModelConfig ReadQwen3Moe(ConfigReader& reader);
ModelConfig ReadQwen3Next(ConfigReader& reader);

// Parts that any family may use, in common.cc.

inline constexpr double kUsualEps = 1e-6;
inline constexpr double kUsualRopeTheta = 1e4;
inline constexpr int kWidestHead = 4096;

// Reads the model-wide sizes, and makes one LayerConfig for each layer, for the family to fill in.
ModelConfig ReadBasics(ConfigReader& reader, double default_eps = kUsualEps, const char* eps_key = "rms_norm_eps",
                       std::optional<int> default_layers = {});
// Returns the section of a multimodal wrapper that describes its text model.
ConfigReader ReadTextSection(ConfigReader& wrapper);
// Applies the keys of the wrapper that bear on the text model, which was read from `text`.
void ReadWrapperKeys(ConfigReader& wrapper, ConfigReader& text, bool tied_by_default, ModelConfig& config);
bool IsStoredInBf16(ConfigReader& reader);
// Refuses a matrix with so many rows or columns that counts of bytes could overflow. The message blames `key`.
void LimitWidth(ConfigReader& reader, const std::string& key, int64_t width);

struct GqaDefaults {
  double rope_theta = kUsualRopeTheta;
  int head_dim = 0;                     // 0 stands for hidden_size / num_attention_heads.
  int kv_heads = 0;                     // 0 stands for num_attention_heads.
  std::optional<double> rotary_factor;  // See ReadRope.
  bool rotary = true;
};
GqaConfig ReadGqa(ConfigReader& reader, const ModelConfig& config, const GqaDefaults& defaults);
MlpConfig ReadMlp(ConfigReader& reader);
// Reads the number and the width of the experts from these keys. The router is a softmax until the family changes it.
MoeConfig ReadExperts(ConfigReader& reader, const std::string& count_key, const std::string& width_key);
// Gives the experts a shared MLP, as wide as `key` says.
void ReadSharedMlp(ConfigReader& reader, const std::string& key, MoeConfig& moe);
// A family's keys for the fields of RecurrentSizes, each with its default.
struct RecurrentKeys {
  using Key = std::pair<std::string, int>;
  Key key_heads;
  Key value_heads;
  Key key_dim;
  Key value_dim;
  Key taps;
};
RecurrentSizes ReadRecurrentSizes(ConfigReader& reader, const RecurrentKeys& keys);
// Makes all layers alike.
void SetEveryLayer(ModelConfig& config, const LayerConfig& layer);

// Mixtral's names for its experts and router, as released and as transformers holds them. In mixtral.cc.
MoeNames MixtralNames();

// Qwen2's sliding windows, which Qwen3 keeps, in qwen2.cc.

// Returns 0 unless use_sliding_window is set.
int ReadQwenWindow(ConfigReader& reader);
// Gives every layer this attention and a dense MLP. Those that slide get the window.
void ReadQwenDenseLayers(ConfigReader& reader, GqaConfig attention, ModelConfig& config);

// Gives a dense MLP to the layers that decoder_sparse_step and mlp_only_layers leave without experts. In qwen3.cc.
void ReadQwenSparseLayers(ConfigReader& reader, ModelConfig& config);

// Rotary embeddings, in rope.cc.

struct RopeReading {
  RopeConfig rope;
  double latent_softmax_factor = 1;  // What YaRN multiplies the scores of latent attention by.
};
// Reads either spelling: rope_parameters, or rope_theta with rope_scaling. A family that applies
// partial_rotary_factor to `width` gives its default; for the others any factor but 1 is refused.
RopeReading ReadRope(ConfigReader& reader, int width, double default_theta, int max_positions,
                     std::optional<double> default_rotary_factor = {});
// Reads the scaling from `section`, which is within the config that `reader` reads.
RopeReading ReadScaledRope(ConfigReader& reader, ConfigReader& section, int width, double theta, int max_positions);

// Parts of DeepSeek-V2 and V3 that their successors keep, in deepseek_v2.cc and deepseek_v3.cc.

// The rope pairs adjacent channels.
MlaConfig ReadMla(ConfigReader& reader, const ModelConfig& config);

struct DeepseekDefaults {
  const char* count_key = "num_local_experts";  // The family's other spelling of n_routed_experts.
  int shared_experts = 0;
  int dense_layers = 0;
  double routed_scale = 1;
};
// Gives the first layers a dense MLP, and the others routed and shared experts.
void ReadDeepseekExperts(ConfigReader& reader, const DeepseekDefaults& defaults, ModelConfig& config);
// Reads n_group and topk_group. A key without a default is required.
void ReadExpertGroups(ConfigReader& reader, std::optional<int> groups, std::optional<int> top_groups, MoeConfig& moe);

struct DeepseekV3Defaults {
  double eps = kUsualEps;
  int groups = 8;
  int top_groups = 4;
  int dense_layers = 3;
  double routed_scale = 2.5;
};
// Sigmoid routing by expert groups, with a correction bias.
void ReadDeepseekV3Router(ConfigReader& reader, int groups, int top_groups, MoeConfig& moe);
// ReadDeepseekExperts, with that router.
void ReadDeepseekV3Experts(ConfigReader& reader, const DeepseekV3Defaults& defaults, ModelConfig& config);
// Makes each layer dense or sparse as mlp_layer_types says, if the config has that list.
void ReadMlpLayerTypes(ConfigReader& reader, ModelConfig& config);
// Reads everything but the draft head.
ModelConfig ReadLikeDeepseekV3(ConfigReader& reader, const DeepseekV3Defaults& defaults);
// Reads the multi-token prediction head that is stored as one more layer. It attends as the model's first layer does.
DraftConfig ReadDeepseekV3Draft(ConfigReader& reader, const ModelConfig& config);

}  // namespace moiety
