// Qwen3-Next and Qwen3.5 to 3.8: Gated DeltaNet in most layers and gated attention in the rest, zero-centred norms, and
// a shared expert with a gate. Qwen3.5 is released in a wrapper with a vision tower, of which only the text is served.
#include <algorithm>

#include "runtime/models/families.h"

namespace moiety {
namespace {

constexpr int kImageToken = 248056;
constexpr int kVideoToken = 248057;

GqaConfig ReadGatedAttention(ConfigReader& reader, const ModelConfig& config, int default_kv_heads) {
  reader.Require(reader.Flag("attn_output_gate", true), "attn_output_gate", "only true is supported");
  reader.Require(!reader.Flag("use_sliding_window", false), "use_sliding_window", "this family has no window");
  GqaConfig attention = ReadGqa(reader, config, {.head_dim = 256, .kv_heads = default_kv_heads, .rotary_factor = 0.25});
  attention.qk_norm = QkNorm::kPerHead;
  attention.output_gate = true;
  return attention;
}

DeltaNetConfig ReadDeltaNet(ConfigReader& reader) {
  reader.OneOf("output_gate_type", {"swish", "silu"});
  const RecurrentSizes sizes = ReadRecurrentSizes(reader, {.key_heads = {"linear_num_key_heads", 16},
                                                           .value_heads = {"linear_num_value_heads", 32},
                                                           .key_dim = {"linear_key_head_dim", 128},
                                                           .value_dim = {"linear_value_head_dim", 128},
                                                           .taps = {"linear_conv_kernel_dim", 4}});
  return {sizes};
}

// Whether each layer has full attention.
std::vector<bool> ReadLayerTypes(ConfigReader& reader, size_t layers) {
  const std::vector<std::string> types = reader.Texts("layer_types");
  const size_t interval = reader.Count("full_attention_interval", 4);
  reader.Require(!reader.Has("layer_types") || types.size() >= layers, "layer_types", "it must name every layer");
  reader.Require(!reader.Has("layer_types") || !reader.Overridden("full_attention_interval"), "full_attention_interval",
                 "layer_types takes precedence; override that");
  std::vector<bool> full;
  for (size_t index = 0; index < layers; ++index) {
    const bool listed = index < types.size();
    reader.Require(!listed || types[index] == "full_attention" || types[index] == "linear_attention", "layer_types",
                   R"(each layer must be "linear_attention" or "full_attention")");
    full.push_back(listed ? types[index] == "full_attention" : (index + 1) % interval == 0);
  }
  return full;
}

// The head is one layer of full attention, which keeps no recurrent state.
DraftConfig ReadDraft(ConfigReader& reader, const LayerConfig& layer) {
  DraftConfig draft = {.stored = {{"mtp.", "the multi-token prediction head"}}};
  if (reader.Flag("mtp_use_dedicated_embeddings", false)) {
    draft.unsupported_drafter = "one with embeddings of its own (mtp_use_dedicated_embeddings)";
  } else if (reader.Count("mtp_num_hidden_layers", 1, 0) > 0) {
    draft.head = DraftHeadConfig{.prefix = "mtp.",
                                 .input = ConcatenatedDraftInput{"fc"},
                                 .layer = layer,
                                 .token_norm = "pre_fc_norm_embedding",
                                 .state_norm = "pre_fc_norm_hidden",
                                 .final_norm = "norm",
                                 .layer_path = "layers.0."};
  }
  return draft;
}

ModelConfig ReadHybrid(ConfigReader& reader, bool with_experts, bool by_key_head) {
  ModelConfig config = ReadBasics(reader);
  config.norm_offset = 1;
  LayerConfig full = {ReadGatedAttention(reader, config, with_experts ? 2 : 4), MoeLayerConfig{}};
  if (with_experts) {
    config.moe = ReadExperts(reader, "num_experts", "moe_intermediate_size");
    ReadSharedMlp(reader, "shared_expert_intermediate_size", config.moe);
    config.moe.rule.normalize = reader.Flag("norm_topk_prob", true);
    config.moe.names.shared = "mlp.shared_expert";
    config.moe.names.shared_gate = "mlp.shared_expert_gate";
  } else {
    full.feed_forward = ReadMlp(reader);
  }
  SetEveryLayer(config, full);
  DeltaNetConfig linear = ReadDeltaNet(reader);
  linear.by_key_head = by_key_head;
  const std::vector<bool> is_full = ReadLayerTypes(reader, config.layers.size());
  for (size_t index = 0; index < is_full.size(); ++index) {
    if (!is_full[index]) config.layers[index].attention = linear;
  }
  config.draft = ReadDraft(reader, full);
  return config;
}

// The releases and transformers' wrapper have "model.language_model.layers", vLLM has "language_model.model.layers",
// and a text model on its own has "model.layers". The renames reduce all to the last.
ModelConfig ReadText(ConfigReader& reader, bool with_experts) {
  ModelConfig config = ReadHybrid(reader, with_experts, /*by_key_head=*/false);
  config.renames = {{"model.visual", "visual"}, {"model.language_model", "model"}, {"language_model", ""}};
  config.vision.prefixes = {"visual."};
  if (!with_experts) return config;
  config.moe.names.stacked_gate_up = "mlp.experts.gate_up_proj";
  config.moe.names.stacked_down = "mlp.experts.down_proj";
  constexpr const char* kIgnored = "transformers ignores it for this family";
  reader.Require(config.moe.rule.normalize, "norm_topk_prob", kIgnored);
  reader.Require(reader.Count("decoder_sparse_step", 1) == 1, "decoder_sparse_step", kIgnored);
  reader.Require(reader.Numbers("mlp_only_layers").empty(), "mlp_only_layers", kIgnored);
  return config;
}

ModelConfig ReadWrapper(ConfigReader& reader, bool with_experts) {
  ConfigReader text = ReadTextSection(reader);
  text.OneOf("model_type", {with_experts ? "qwen3_5_moe_text" : "qwen3_5_text"});
  ModelConfig config = ReadText(text, with_experts);
  ReadWrapperKeys(reader, text, /*tied_by_default=*/config.tied_embeddings, config);
  config.names.embedding = "model.language_model.embed_tokens";
  config.names.layers = "model.language_model.layers";
  config.names.final_norm = "model.language_model.norm";
  config.renames.insert(config.renames.end(), {{"model", "model.language_model"}, {"visual", "model.visual"}});
  config.vision = {.prefixes = {"model.visual."},
                   .placeholder_token_ids = {reader.Count("image_token_id", kImageToken, 0),
                                             reader.Count("video_token_id", kVideoToken, 0)}};
  return config;
}

}  // namespace

ModelConfig ReadQwen35(ConfigReader& reader) { return ReadWrapper(reader, /*with_experts=*/false); }
ModelConfig ReadQwen35Moe(ConfigReader& reader) { return ReadWrapper(reader, /*with_experts=*/true); }
ModelConfig ReadQwen35Text(ConfigReader& reader) { return ReadText(reader, /*with_experts=*/false); }
ModelConfig ReadQwen35MoeText(ConfigReader& reader) { return ReadText(reader, /*with_experts=*/true); }

ModelConfig ReadQwen3Next(ConfigReader& reader) {
  ModelConfig config = ReadHybrid(reader, /*with_experts=*/true, /*by_key_head=*/true);
  ReadQwenSparseLayers(reader, config);
  if (config.draft.head && std::ranges::none_of(config.layers, &LayerConfig::has_experts))
    config.draft.head->layer.feed_forward = config.layers.front().feed_forward;
  return config;
}

}  // namespace moiety
