// MiniMax-M2: grouped-query attention that normalises queries and keys across all heads and rotates a part of each
// head, and experts in every layer with sigmoid routing.
#include "runtime/models/families.h"

namespace moiety {
namespace {

constexpr int kHeadDim = 128;

// The released configs have keys that transformers never reads. Only the values that it assumes are accepted.
void RefuseOtherVariants(ConfigReader& reader) {
  for (const char* key : {"use_qk_norm", "use_routing_bias"})
    reader.Require(reader.Flag(key, true), key, "only true is supported");
  reader.OneOf("qk_norm_type", {"per_layer"});
  reader.OneOf("scoring_func", {"sigmoid"});
  reader.Require(!reader.Flag("attention_bias", false), "attention_bias", "MiniMax-M2 has no biases");
  reader.Require(!reader.Has("sliding_window"), "sliding_window", "MiniMax-M2 has no window");
  reader.Require(reader.Count("shared_intermediate_size", 0, 0) == 0, "shared_intermediate_size",
                 "MiniMax-M2 has no shared expert");
  for (const int32_t type : reader.Numbers("attn_type_list")) {
    reader.Require(type == 1, "attn_type_list",
                   "only full attention (1) is supported; linear attention keeps a recurrent state");
  }
}

// The releases give the rotated width as rotary_dim. transformers 5.17 reads only partial_rotary_factor, and without it
// rotates the whole head. A config with rope_parameters has been through transformers 5, and so needs both keys.
GqaConfig ReadAttention(ConfigReader& reader, const ModelConfig& config) {
  const int head_dim = reader.Count("head_dim", kHeadDim);
  const int rotary_dim = reader.Count("rotary_dim", head_dim);
  const double factor = static_cast<double>(rotary_dim) / head_dim;
  reader.Require(rotary_dim <= head_dim && rotary_dim % 2 == 0, "rotary_dim", "it must be even, and at most head_dim");
  const bool has_factor =
      reader.Has("partial_rotary_factor") || reader.Section("rope_parameters").Has("partial_rotary_factor");
  reader.Require(rotary_dim == head_dim || has_factor || !reader.Has("rope_parameters"), "rotary_dim",
                 absl::StrCat("transformers ignores it and rotates the whole head; add \"partial_rotary_factor\": ",
                              factor, " to config.json, and load the model again"));
  GqaConfig attention =
      ReadGqa(reader, config, {.rope_theta = 5e6, .head_dim = kHeadDim, .kv_heads = 8, .rotary_factor = factor});
  reader.Require(!reader.Has("rotary_dim") || attention.rope.width() == rotary_dim, "rotary_dim",
                 absl::StrCat("partial_rotary_factor makes it ", attention.rope.width()));
  attention.qk_norm = QkNorm::kAllHeads;
  return attention;
}

}  // namespace

ModelConfig ReadMinimaxM2(ConfigReader& reader) {
  ModelConfig config = ReadBasics(reader);
  RefuseOtherVariants(reader);
  SetEveryLayer(config, {ReadAttention(reader, config), MoeLayerConfig{}});
  MoeConfig& moe = config.moe;
  moe = ReadExperts(reader, reader.Either("num_local_experts", "num_experts"), "intermediate_size");
  moe.rule.score = RouterScore::kSigmoid;
  moe.rule.normalize = true;
  moe.correction_bias = true;
  moe.names = MixtralNames();
  moe.names.correction_bias_module = "block_sparse_moe";
  config.renames = {{"mlp.e_score_correction_bias", "block_sparse_moe.e_score_correction_bias"}};
  return config;
}

}  // namespace moiety
