// A model's architecture as plain data. Each family fills it in from its config.json.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "core/names.h"
#include "kernels/attention_args.h"
#include "kernels/expert_args.h"

namespace moiety {

struct RopeConfig {
  std::vector<float> frequencies;  // One per pair of channels.
  float magnitude = 1;             // Multiplies the cosines and sines.
  RopePairing pairing = RopePairing::kHalfSplit;

  int width() const { return 2 * static_cast<int>(frequencies.size()); }
};

enum class QkNorm { kNone, kPerHead, kAllHeads };

struct AttentionConfig {
  int heads = 0;
  float scale = 0;
  bool bias = false;

  // Grouped-query attention.
  int kv_heads = 0;
  int head_dim = 0;
  QkNorm qk_norm = QkNorm::kNone;
  float clip = 0;
  bool sinks = false;

  // Latent attention, if latent_dim is not 0.
  int latent_dim = 0;
  int query_latent_dim = 0;  // 0: queries come straight from the hidden state.
  int nope_dim = 0;
  int value_dim = 0;
  float latent_eps = 0;

  // Compressed attention, if output_groups is not 0. It has a head_dim and a query_latent_dim too.
  int output_groups = 0;  // Of heads, each projected to output_rank values.
  int output_rank = 0;
};

// Hyper-connections: see MixStreamsArgs.
struct StreamsConfig {
  int count = 1;
  int iterations = 0;  // 0: the residual state is a plain sum.
  float eps = 0;

  bool mixed() const { return iterations > 0; }
};

// Chooses the tokens that sparse attention reads.
struct IndexerConfig {
  int heads = 0;
  int head_dim = 0;
  int top_k = 0;  // 0: attention is dense.
  RopePairing pairing = RopePairing::kHalfSplit;
  bool unmarked = false;  // The checkpoint may or may not hold indexers for the layers that need none.
};

// Module paths within a layer. Each list has the released spelling first.
struct MoeNames {
  std::vector<std::string> router = {"mlp.gate"};
  std::vector<std::string> experts = {"mlp.experts"};
  std::vector<std::string> gate = {"gate_proj"};  // These three name the shared MLP's projections too.
  std::vector<std::string> up = {"up_proj"};
  std::vector<std::string> down = {"down_proj"};
  // Tensors that hold all experts, besides `experts`.gate_up_proj and `experts`.down_proj.
  std::string stacked_gate_up;
  std::string stacked_down;
  std::string shared = "mlp.shared_experts";
  std::string correction_bias = "e_score_correction_bias";  // Within the router.
};

struct MoeConfig {
  int experts = 0;
  int width = 0;
  int shared_experts = 0;
  RouterRule rule;
  bool correction_bias = false;  // Steers the choice alone.
  bool router_bias = false;      // Is added to the logits.
  bool expert_bias = false;
  bool interleaved = false;  // See LoraTarget.
  Activation activation;     // Of routed and shared experts.
  MoeNames names;
};

struct LayerConfig {
  bool moe = false;
  int window = 0;
  bool hash_routed = false;  // The token id chooses the experts, so there is no correction bias.
  bool has_indexer = false;  // In the checkpoint.
  bool selects = false;      // Otherwise a sparse layer reuses the latest selection.
  int compress_ratio = 0;    // The tokens in an entry of compressed attention; 0 leaves only the window.
};

// Module paths as released: whole ones, and then those within a layer.
struct DecoderNames {
  std::string embedding = "model.embed_tokens";
  std::string layers = "model.layers";
  std::string final_norm = "model.norm";
  std::string head = "lm_head";
  std::string attention_norm = "input_layernorm";
  std::string attention = "self_attn";
  std::string mlp_norm = "post_attention_layernorm";
};

struct ModelConfig {
  std::string model_type;
  int hidden = 0;
  int vocab = 0;
  int max_positions = 0;
  float eps = 0;
  bool tied_embeddings = false;
  bool stored_in_bf16 = false;
  std::vector<int32_t> eos_token_ids;
  Renames renames;                              // From other spellings of tensors and modules to the released ones.
  std::string scale_leaf = "weight_scale_inv";  // The released name of a packed matrix's scales.

  std::vector<LayerConfig> layers;
  int draft_layers = 0;  // Stored after the model's own, and not loaded.
  // If not empty, the name of a drafter that the checkpoint has in place of a multi-token prediction head.
  std::string other_drafter;
  DecoderNames names;
  StreamsConfig streams;
  RopeConfig rope;
  RopeConfig compressed_rope;  // For layers with a compress_ratio.
  AttentionConfig attention;
  IndexerConfig indexer;
  int mlp_width = 0;
  bool mlp_bias = false;
  MoeConfig moe;

  float embedding_scale = 1;
  float residual_scale = 1;
  float logit_scale = 1;
};

}  // namespace moiety
