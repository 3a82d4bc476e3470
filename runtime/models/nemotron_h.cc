// Nemotron-H and Nemotron-3: each layer is one of Mamba-2, attention without rotary embeddings, a dense MLP and a
// mixture of experts. MLPs and experts have no gate, and square their rectified values.
#include <map>

#include "runtime/models/families.h"

namespace moiety {
namespace {

// With the up projection as its own gate, a sigmoid this sharp makes the activation relu(up) * up.
constexpr Activation kReluSquared = {.sharpness = 1e30F};

// One letter for each layer, as in hybrid_override_pattern.
std::string ReadPattern(ConfigReader& reader) {
  const std::map<std::string, char> letters = {{"mamba", 'M'},     {"linear_attention", 'M'},
                                               {"attention", '*'}, {"full_attention", '*'},
                                               {"moe", 'E'},       {"mlp", '-'}};
  const std::string list_key = reader.Either("layers_block_type", "layer_types");
  const std::string pattern_key = "hybrid_override_pattern";
  std::string pattern;
  for (const std::string& type : reader.Texts(list_key)) {
    reader.Require(letters.contains(type), list_key, R"(each layer must be "mamba", "attention", "moe" or "mlp")");
    pattern += letters.contains(type) ? letters.at(type) : 'M';
  }
  std::string written = reader.Text(pattern_key, pattern);
  reader.Require(pattern.empty() || written == pattern, pattern_key, list_key + " lists other layers");
  reader.Require(!written.empty() && written.find_first_not_of("M*E-") == std::string::npos, pattern_key,
                 "it must have one of M, *, E and - for each layer");
  return written;
}

Mamba2Config ReadMamba2(ConfigReader& reader) {
  reader.OneOf("mamba_hidden_act", {"silu", "swish"});
  const std::string limit_key = reader.Either("time_step_limit", "mamba_dt_limit");
  reader.Require(!reader.Has(limit_key) || reader.Equals(limit_key, R"([0, {"__float__": "Infinity"}])"), limit_key,
                 "the time step is never clamped. transformers clamps it at time_step_min, though not when it decodes; "
                 "in a trainer, set time_step_limit = (0, float('inf')) on each Mamba mixer");
  const RecurrentSizes sizes =
      ReadRecurrentSizes(reader, {.key_heads = {reader.Either("n_groups", "mamba_n_groups"), 8},
                                  .value_heads = {"mamba_num_heads", 128},
                                  .key_dim = {"ssm_state_size", 128},
                                  .value_dim = {"mamba_head_dim", 64},
                                  .taps = {reader.Either("conv_kernel", "mamba_d_conv"), 4}});
  return {sizes, reader.Flag(reader.Either("use_conv_bias", "mamba_conv_bias"), true)};
}

MoeConfig ReadUngatedExperts(ConfigReader& reader) {
  MoeConfig moe = ReadExperts(reader, reader.Either("n_routed_experts", "num_local_experts"), "moe_intermediate_size");
  ReadDeepseekV3Router(reader, /*groups=*/1, /*top_groups=*/1, moe);
  moe.rule.scale = static_cast<float>(reader.Positive("routed_scaling_factor", 1));
  moe.activation = kReluSquared;
  moe.gated = false;
  moe.latent = reader.Count("moe_latent_size", 0);
  LimitWidth(reader, "moe_latent_size", moe.latent);
  reader.Require(reader.Count("n_shared_experts", 1) == 1, "n_shared_experts", "only 1 is supported");
  ReadSharedMlp(reader, "moe_shared_expert_intermediate_size", moe);
  moe.names = {.router = {"mixer.gate"},
               .experts = {"mixer.experts"},
               .shared = "mixer.shared_experts",
               .into_latent = "mixer.fc1_latent_proj",
               .from_latent = "mixer.fc2_latent_proj"};
  return moe;
}

}  // namespace

ModelConfig ReadNemotronH(ConfigReader& reader) {
  const std::string pattern = ReadPattern(reader);
  ModelConfig config = ReadBasics(reader, 1e-5, "layer_norm_epsilon", std::ssize(pattern));
  reader.Require(config.layers.size() == pattern.size(), "num_hidden_layers",
                 absl::StrCat("the config lists the types of ", pattern.size(), " layers"));
  reader.OneOf("mlp_hidden_act", {"relu2"});
  for (const char* key : {"attention_bias", "mamba_proj_bias", "mlp_bias", "use_bias"})
    reader.Require(!reader.Flag(key, false), key, "only false is supported");
  reader.Require(!reader.Has("sliding_window"), "sliding_window", "this family has no window");

  std::map<char, LayerConfig> kinds = {
      {'M', {ReadMamba2(reader), NoSublayer{}}},
      {'*', {ReadGqa(reader, config, {.head_dim = 128, .kv_heads = 8, .rotary = false}), NoSublayer{}}},
      {'E', {NoSublayer{}, MoeLayerConfig{}}}};
  if (pattern.find('E') != std::string::npos) config.moe = ReadUngatedExperts(reader);
  if (pattern.find('-') != std::string::npos)
    kinds['-'] = {NoSublayer{}, MlpConfig{.width = ReadMlp(reader).width, .activation = kReluSquared, .gated = false}};
  for (size_t index = 0; index < std::min(pattern.size(), config.layers.size()); ++index)
    config.layers[index] = kinds[pattern[index]];

  config.names = {.embedding = "backbone.embeddings",
                  .layers = "backbone.layers",
                  .final_norm = "backbone.norm_f",
                  .attention_norm = "norm",
                  .attention = "mixer",
                  .mlp_norm = "norm",
                  .mlp = "mixer",
                  .recurrent = "mixer"};
  config.renames = {{"model", "backbone"}};
  config.draft.stored = {{"mtp.", "the multi-token prediction head"}};
  if (reader.Count("num_nextn_predict_layers", 0, 0) > 0)
    config.draft.unsupported_drafter = "a head of several layers (mtp_layers_block_type)";
  return config;
}

}  // namespace moiety
