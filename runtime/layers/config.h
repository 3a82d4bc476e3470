// A model's architecture as plain data. A function for each family in runtime/models/ fills it in from config.json, and
// the layers build themselves from it, so no layer knows which family it belongs to.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "core/names.h"
#include "kernels/attention_args.h"
#include "kernels/expert_args.h"

namespace moiety {

// Rotary position embedding.
struct RopeConfig {
  std::vector<float> frequencies;  // One for each pair of channels.
  float magnitude = 1;             // Multiplies the cosines and sines.
  RopePairing pairing = RopePairing::kHalfSplit;

  int width() const { return 2 * static_cast<int>(frequencies.size()); }
  bool operator==(const RopeConfig&) const = default;
};

// The RMS norm on queries and keys: none, over each head, or over all heads together.
enum class QkNorm { kNone, kPerHead, kAllHeads };

// Grouped-query attention, which includes plain multi-head attention.
struct GqaConfig {
  int heads = 0;
  int kv_heads = 0;
  int head_dim = 0;
  float scale = 0;  // Multiplies the scores before the softmax.
  bool qkv_bias = false;
  bool output_bias = false;
  QkNorm qk_norm = QkNorm::kNone;
  float clip = 0;            // If positive, queries, keys and values are clamped to this magnitude.
  bool sinks = false;        // Each head has a learned logit that takes part in the softmax but has no value.
  int window = 0;            // If positive, a token attends to only this many tokens, itself included.
  RopeConfig rope;           // If it is narrower than a head, it rotates the head's first channels. It may be empty.
  bool output_gate = false;  // q_proj also gives each head a gate, whose sigmoid multiplies the head's output.

  bool operator==(const GqaConfig&) const = default;
};

// An indexer scores the cached entries for each token, and attention then reads only the `top_k` best.
struct IndexerConfig {
  int heads = 0;
  int head_dim = 0;
  int top_k = 0;
  RopePairing pairing = RopePairing::kHalfSplit;

  bool operator==(const IndexerConfig&) const = default;
};

// Makes latent attention sparse.
struct SparseConfig {
  // What the checkpoint holds for the indexer of a layer that does not select.
  enum class UnusedWeights { kAbsent, kLoaded, kSkippedIfPresent };

  IndexerConfig indexer;
  bool selects = true;  // If false, the layer reuses the selection of the latest layer that made one.
  UnusedWeights unused_weights = UnusedWeights::kAbsent;

  bool operator==(const SparseConfig&) const = default;
};

// Multi-head latent attention: the cache holds one low-rank latent for each token, from which keys and values follow.
struct MlaConfig {
  int heads = 0;
  int latent_dim = 0;
  int query_latent_dim = 0;  // 0 if queries are projected straight from the hidden state.
  int nope_dim = 0;          // The channels of a query or key head that are not rotated.
  int value_dim = 0;
  float scale = 0;
  float latent_eps = 0;  // The epsilon of the norms on the two latents.
  bool bias = false;
  RopeConfig rope;
  std::optional<SparseConfig> sparse;

  bool operator==(const MlaConfig&) const = default;
};

// Attention over a window of recent tokens, and over cached entries that each summarise a block of earlier tokens.
struct CompressedConfig {
  int heads = 0;
  int head_dim = 0;
  int query_latent_dim = 0;
  int output_groups = 0;  // The heads form this many groups, and each group is projected to `output_rank` values.
  int output_rank = 0;
  float scale = 0;
  int window = 0;
  int compress_ratio = 0;    // The tokens in a block. With 0 the layer attends only to its window.
  bool overlapping = false;  // An entry summarises the block before its own as well.
  RopeConfig rope;
  std::optional<IndexerConfig> indexer;  // Without one, a token attends to every entry.

  bool operator==(const CompressedConfig&) const = default;
};

// A recurrent layer keeps a matrix [key_dim, value_dim] for each value head, in place of a KV cache. Mamba-2 says
// "group" for key head, and "state size" for key_dim.
struct RecurrentSizes {
  int key_heads = 0;
  int value_heads = 0;  // A multiple of key_heads.
  int key_dim = 0;
  int value_dim = 0;
  int taps = 0;  // Of the causal convolution.

  bool operator==(const RecurrentSizes&) const = default;
};

// Gated DeltaNet. RecurrenceArgs gives the arithmetic of this and of Mamba-2.
struct DeltaNetConfig {
  RecurrentSizes sizes;
  // The input projections are in_proj_qkvz and in_proj_ba, with each key head's rows together. Otherwise they are
  // in_proj_qkv, in_proj_z, in_proj_b and in_proj_a.
  bool by_key_head = false;

  bool operator==(const DeltaNetConfig&) const = default;
};

struct Mamba2Config {
  RecurrentSizes sizes;
  bool convolution_bias = false;

  bool operator==(const Mamba2Config&) const = default;
};

// Stands for the missing part of a layer that has only attention, or only a feed-forward part.
struct NoSublayer {
  bool operator==(const NoSublayer&) const = default;
};

// How a layer mixes information across tokens. A new mechanism adds its config here and an overload of MakeAttention.
using AttentionConfig = std::variant<GqaConfig, MlaConfig, CompressedConfig, DeltaNetConfig, Mamba2Config, NoSublayer>;

// A dense MLP.
struct MlpConfig {
  int width = 0;
  bool bias = false;
  Activation activation;
  bool gated = true;  // Without a gate projection, the up projection is both inputs of the activation.

  bool operator==(const MlpConfig&) const = default;
};

// A mixture of experts. Its sizes are in ModelConfig::moe, since all layers share one shape of placement.
struct MoeLayerConfig {
  // If not empty, the name within the router of a table that gives each token id its experts (hash routing). The
  // router then only weights them, and has no correction bias.
  std::string token_table;

  bool operator==(const MoeLayerConfig&) const = default;
};

using FeedForwardConfig = std::variant<MlpConfig, MoeLayerConfig, NoSublayer>;

struct LayerConfig {
  AttentionConfig attention;
  FeedForwardConfig feed_forward;

  bool has_experts() const { return std::holds_alternative<MoeLayerConfig>(feed_forward); }
  bool operator==(const LayerConfig&) const = default;
};

// Module paths within a layer. Each list has the spelling of the released checkpoints first.
struct MoeNames {
  std::vector<std::string> router = {"mlp.gate"};
  std::vector<std::string> experts = {"mlp.experts"};
  std::vector<std::string> gate = {"gate_proj"};  // These three name the shared MLP's projections too.
  std::vector<std::string> up = {"up_proj"};
  std::vector<std::string> down = {"down_proj"};
  // Tensors that hold all experts, if the family has names for them besides `experts`.gate_up_proj and .down_proj.
  std::string stacked_gate_up;
  std::string stacked_down;
  std::string shared = "mlp.shared_experts";
  std::string correction_bias = "e_score_correction_bias";  // Within the router.
  std::string correction_bias_module;  // If not empty, the correction bias is within this module instead.
  std::string shared_gate;  // If not empty, the sigmoid of this projection multiplies the shared MLP's output.
  std::string into_latent;  // See MoeConfig::latent.
  std::string from_latent;

  bool operator==(const MoeNames&) const = default;
};

// What all layers with experts have in common.
struct MoeConfig {
  int experts = 0;
  int width = 0;  // The intermediate size of one expert.
  int shared_experts = 0;
  RouterRule rule;
  bool correction_bias = false;  // A bias that affects which experts are chosen, but not their weights.
  bool router_bias = false;      // A bias that is added to the router's logits.
  bool expert_bias = false;
  bool interleaved = false;  // See ShardedWeight::interleaved.
  Activation activation;     // Of both routed and shared experts.
  MoeNames names;
  bool gated = true;  // As in MlpConfig.
  // If positive, the routed experts read and write this many values, between two projections of the hidden state.
  int latent = 0;
  // The width of a shared MLP that cannot be sliced into experts like the routed ones. `shared_experts` is then 0.
  int unsliced_shared_width = 0;

  int64_t shared_width() const { return int64_t{width} * shared_experts + unsliced_shared_width; }
  bool operator==(const MoeConfig&) const = default;
};

// Hyper-connections keep the residual as several streams, and mix them around each sublayer with weights that depend on
// the token. MixStreamsArgs gives the arithmetic.
struct HyperConnectionsConfig {
  // The tensors that give the mixing weights at one place.
  struct Names {
    std::string projection;
    std::string bias;
    std::string scale;

    bool operator==(const Names&) const = default;
  };

  int streams = 1;
  int iterations = 0;  // Of the Sinkhorn normalisation.
  float eps = 0;
  Names before_attention;  // Within a layer.
  Names before_mlp;        // Within a layer.
  Names before_head;       // At the top of the model, and within a draft head.

  bool operator==(const HyperConnectionsConfig&) const = default;
};

// A draft head's input is a projection of the next token's embedding concatenated with the final hidden state.
struct ConcatenatedDraftInput {
  std::string projection;

  bool operator==(const ConcatenatedDraftInput&) const = default;
};

// Each residual stream of a draft head starts as a projection of the embedding plus one of the model's own stream.
struct PerStreamDraftInput {
  std::string token_projection;
  std::string state_projection;

  bool operator==(const PerStreamDraftInput&) const = default;
};

// A multi-token prediction head: one more decoder layer. All of its names are within `prefix`.
struct DraftHeadConfig {
  std::string prefix;  // Ends with a dot.
  std::variant<ConcatenatedDraftInput, PerStreamDraftInput> input;
  LayerConfig layer;
  std::string token_norm;
  std::string state_norm;
  std::string final_norm;
  std::vector<std::string> vocabulary_copies;  // Tensors that repeat the model's embedding and head, and are skipped.
  std::string layer_path;                      // Of the decoder layer: empty, or with a final dot.

  bool operator==(const DraftHeadConfig&) const = default;
};

// Tensors of a checkpoint that belong to a drafter. They are skipped, unless they are those of the draft head in use.
struct DraftTensors {
  std::string prefix;
  std::string description;  // For the log.
  std::string marker;       // If not empty, they are skipped only if a tensor of this name is among them.

  bool operator==(const DraftTensors&) const = default;
};

struct DraftConfig {
  std::optional<DraftHeadConfig> head;  // What --num-speculative-tokens runs.
  std::string unsupported_drafter;      // The name of another kind of drafter, if the checkpoint has one instead.
  std::vector<DraftTensors> stored;

  bool operator==(const DraftConfig&) const = default;
};

// The parts of a multimodal model that read images and video. They are never run.
struct VisionConfig {
  std::vector<std::string> prefixes;           // Of their tensors, which are skipped. Each ends with a dot.
  std::vector<int32_t> placeholder_token_ids;  // They stand for an image or a video, so a prompt with one is refused.

  bool operator==(const VisionConfig&) const = default;
};

// Module paths as the released checkpoints spell them.
struct DecoderNames {
  std::string embedding = "model.embed_tokens";
  std::string layers = "model.layers";
  std::string final_norm = "model.norm";
  std::string head = "lm_head";
  // Within a layer.
  std::string attention_norm = "input_layernorm";
  std::string attention = "self_attn";
  std::string mlp_norm = "post_attention_layernorm";
  std::string mlp = "mlp";
  std::string recurrent = "linear_attn";

  bool operator==(const DecoderNames&) const = default;
};

// A pushed config must give an equal struct, apart from the fields that runtime/models/config_comparison.cc clears.
struct ModelConfig {
  std::string model_type;
  int hidden = 0;
  int vocab = 0;
  int max_positions = 0;
  float eps = 0;          // Of the RMS norms.
  float norm_offset = 0;  // Added to their weights, except within a recurrent layer. 1 makes them zero-centred.
  bool tied_embeddings = false;
  bool stored_in_bf16 = false;
  std::vector<int32_t> eos_token_ids;
  float embedding_scale = 1;
  float residual_scale = 1;  // Multiplies each sublayer's output before it is added to the residual.
  float logit_scale = 1;

  std::vector<LayerConfig> layers;
  MoeConfig moe;
  std::optional<HyperConnectionsConfig> hyper_connections;  // Without them, the residual is a plain sum.
  DraftConfig draft;
  VisionConfig vision;

  DecoderNames names;
  Renames renames;                              // From other spellings of tensors and modules to the released ones.
  std::string scale_leaf = "weight_scale_inv";  // The last segment of the released name of a packed matrix's scales.

  // The path of a layer, with a final dot.
  std::string LayerPrefix(size_t layer) const { return names.layers + "." + std::to_string(layer) + "."; }
  // The width of a routed expert's input and output.
  int expert_inputs() const { return moe.latent > 0 ? moe.latent : hidden; }
  bool operator==(const ModelConfig&) const = default;
};

// Whether any layer has grouped-query attention. No family mixes that with latent or compressed attention.
inline bool HasGroupedAttention(const ModelConfig& config) {
  for (const LayerConfig& layer : config.layers) {
    if (std::holds_alternative<GqaConfig>(layer.attention)) return true;
  }
  return false;
}

}  // namespace moiety
