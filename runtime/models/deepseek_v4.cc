#include <algorithm>
#include <cmath>
#include <map>

#include "kernels/stream_args.h"
#include "runtime/models/families.h"

namespace moiety {
namespace {

constexpr int kWidestV4Head = 4096;
constexpr int kWidestV4Projection = 1 << 17;
constexpr int kMostSinkhornRounds = 1000;

void NameAsReleased(ModelConfig& config) {
  config.names = {"embed", "layers", "norm", "head", "attn_norm", "attn", "ffn_norm"};
  config.moe.names = {.router = {"ffn.gate"},
                      .experts = {"ffn.experts"},
                      .gate = {"w1", "gate_proj"},
                      .up = {"w3", "up_proj"},
                      .down = {"w2", "down_proj"},
                      .shared = "ffn.shared_experts",
                      .correction_bias = "bias"};
  config.scale_leaf = "scale";
  // From the names that transformers has in memory, and from the mixture of both that it saves.
  config.renames = {{"model", ""},
                    {"embed_tokens", "embed"},
                    {"lm_head", "head"},
                    {"input_layernorm", "attn_norm"},
                    {"post_attention_layernorm", "ffn_norm"},
                    {"self_attn", "attn"},
                    {"mlp", "ffn"},
                    {"e_score_correction_bias", "bias"},
                    {"q_a_proj", "wq_a"},
                    {"q_a_norm", "q_norm"},
                    {"q_b_proj", "wq_b"},
                    {"kv_proj", "wkv"},
                    {"attn.norm", "attn.kv_norm"},
                    {"o_a_proj", "wo_a"},
                    {"o_b_proj", "wo_b"},
                    {"sinks", "attn_sink"},
                    {"position_bias", "ape"},
                    {"compressor.indexer.wq_b", "indexer.wq_b"},
                    {"compressor.indexer.scorer", "indexer"},
                    {"compressor.indexer", "indexer.compressor"},
                    {"compressor.gate_proj", "compressor.wgate"},
                    {"compressor.kv_norm", "compressor.norm"}};
  for (const std::string leaf : {"fn", "base", "scale"}) {
    config.renames.emplace_back("attn_hc." + leaf, "hc_attn_" + leaf);
    config.renames.emplace_back("ffn_hc." + leaf, "hc_ffn_" + leaf);
    config.renames.emplace_back("hc_head.hc_" + leaf, "hc_head_" + leaf);
  }
}

// The released config has one scaling, for layers with a compressor. transformers saves the two ropes in full.
void ReadBothRopes(ConfigReader& reader, ModelConfig& config) {
  const int dim = config.attention.head_dim;
  const double share = reader.Positive("partial_rotary_factor", 1.0 * reader.Count("qk_rope_head_dim", dim / 8) / dim);
  const int width = static_cast<int>(dim * std::min(share, 2.0));
  const char* key = reader.Has("partial_rotary_factor") ? "partial_rotary_factor" : "qk_rope_head_dim";
  reader.Require(width > 0 && width % 2 == 0 && width <= std::min(dim, config.indexer.head_dim), key,
                 "the rope's width must be even, and at most head_dim and index_head_dim");
  reader.Require(reader.Count("qk_rope_head_dim", width) == width, "qk_rope_head_dim",
                 "partial_rotary_factor disagrees");

  ConfigReader scaling = reader.Section(reader.Either("rope_parameters", "rope_scaling"));
  const bool saved = scaling.Has("main") && scaling.Has("compress");
  const auto read = [&](ConfigReader section, const std::string& theta_key, double theta) {
    theta = reader.Positive(theta_key, saved ? section.Positive("rope_theta", theta) : theta);
    reader.Require(!saved || section.Positive("rope_theta", theta) == theta, theta_key,
                   "the rope parameters hold another value");
    section.Require(section.Positive("partial_rotary_factor", share) == share, "partial_rotary_factor",
                    "the config's own differs");
    RopeConfig rope = ReadScaledRope(reader, section, width, theta, config.max_positions).rope;
    if (!saved) rope.magnitude = static_cast<float>(section.Positive("attention_factor", 1));
    rope.pairing = RopePairing::kAdjacent;
    return rope;
  };
  config.rope = read(scaling.Section("main"), "rope_theta", 1e4);
  config.compressed_rope = read(saved ? scaling.Section("compress") : scaling, "compress_rope_theta", 1.6e5);
}

void ReadCompressedAttention(ConfigReader& reader, ModelConfig& config) {
  const auto head_width = [&](const std::string& key, int fallback) {
    const int width = reader.Count(key, fallback);
    reader.Require(width % 2 == 0 && width <= kWidestV4Head, key,
                   absl::StrCat("it must be even, up to ", kWidestV4Head));
    return std::min(width, kWidestV4Head);
  };
  const auto factor = [&](const std::string& key, int fallback, int64_t other) {
    const int count = reader.Count(key, fallback);
    reader.Require(count * other <= kWidestV4Projection, key, "that makes a matrix too wide");
    return count;
  };
  reader.Require(reader.Count("num_key_value_heads", 1) == 1, "num_key_value_heads", "only 1 is supported");
  AttentionConfig& attention = config.attention;
  attention.head_dim = head_width("head_dim", 512);
  attention.scale = static_cast<float>(1 / std::sqrt(attention.head_dim));
  attention.query_latent_dim = reader.Count("q_lora_rank", 1024);
  attention.output_groups = reader.Count("o_groups", 8);
  reader.Require(attention.heads % attention.output_groups == 0, "o_groups", "it must divide num_attention_heads");
  attention.output_rank = factor("o_lora_rank", 1024, attention.output_groups);
  config.indexer.head_dim = head_width("index_head_dim", 128);
  config.indexer.heads = factor("index_n_heads", 64, config.indexer.head_dim);
  config.indexer.top_k = std::min(factor("index_topk", 512, 1), config.max_positions);
  ReadBothRopes(reader, config);
}

// Each kind of layer has a released spelling and transformers' own. Either list may go on for draft layers.
void ReadLayerKinds(ConfigReader& reader, std::vector<LayerConfig>& layers) {
  const std::map<std::string, int> kinds = {
      {"sliding_attention", 0}, {"compressed_sparse_attention", 4}, {"heavily_compressed_attention", 128}};
  ConfigReader rates = reader.Section("compress_rates");
  for (const auto& [kind, ratio] : kinds) {
    rates.Require(rates.Count(kind, ratio) == ratio, kind, absl::StrCat("only ", ratio, " is supported"));
  }
  reader.Require(reader.Count("compress_rate_csa", 4) == 4, "compress_rate_csa", "only 4 is supported");
  reader.Require(reader.Count("compress_rate_hca", 128) == 128, "compress_rate_hca", "only 128 is supported");
  const std::vector<int32_t> ratios = reader.Numbers("compress_ratios");
  const std::vector<std::string> types = reader.Texts("layer_types");
  const std::vector<std::string> routers = reader.Texts("mlp_layer_types");
  for (const auto& [key, size] : std::map<std::string, size_t>{
           {"compress_ratios", ratios.size()}, {"layer_types", types.size()}, {"mlp_layer_types", routers.size()}}) {
    reader.Require(!reader.Has(key) || size >= layers.size(), key, "it needs an entry for each layer");
  }
  const size_t hashed = reader.Count("num_hash_layers", 3, 0);
  const int window = reader.Count("sliding_window", 128);
  for (size_t i = 0; i < layers.size(); ++i) {
    LayerConfig& layer = layers[i];
    layer.window = window;
    layer.compress_ratio = i < ratios.size() ? ratios[i] : (i > 1 && i % 2 == 1 ? 4 : 128);
    reader.Require(layer.compress_ratio == 0 || layer.compress_ratio == 4 || layer.compress_ratio == 128,
                   "compress_ratios", "only 0, 4 and 128 are supported");
    if (i < types.size()) {
      reader.Require(kinds.contains(types[i]), "layer_types", absl::StrCat("entry ", i, " is not supported"));
      const int ratio = kinds.contains(types[i]) ? kinds.at(types[i]) : 0;
      reader.Require(ratios.empty() || ratio == layer.compress_ratio, "compress_ratios", "layer_types disagrees");
      layer.compress_ratio = ratio;
    }
    layer.hash_routed = i < routers.size() ? routers[i] == "hash_moe" : i < hashed;
    reader.Require(i >= routers.size() || layer.hash_routed || routers[i] == "moe", "mlp_layer_types",
                   "only hash_moe and moe are supported");
    reader.Require(!reader.Has("num_hash_layers") || layer.hash_routed == (i < hashed), "num_hash_layers",
                   "mlp_layer_types disagrees");
  }
}

void ReadClampedExperts(ConfigReader& reader, ModelConfig& config) {
  ReadExperts(reader, reader.Either("n_routed_experts", "num_local_experts"), "moe_intermediate_size", config);
  reader.OneOf("scoring_func", {"sqrtsoftplus"});
  reader.OneOf("topk_method", {"noaux_tc"});
  reader.Require(reader.Flag("norm_topk_prob", true), "norm_topk_prob", "only true is supported");
  reader.Require(reader.Count("n_shared_experts", 1) == 1, "n_shared_experts", "only 1 is supported");
  MoeConfig& moe = config.moe;
  moe.shared_experts = 1;
  moe.correction_bias = true;
  moe.activation.limit = static_cast<float>(reader.Positive("swiglu_limit", 10));
  moe.rule.score = RouterScore::kSqrtSoftplus;
  moe.rule.normalize = true;
  moe.rule.scale = static_cast<float>(reader.Positive("routed_scaling_factor", 1.5));
}

}  // namespace

ModelConfig ReadDeepseekV4(ConfigReader& reader) {
  ModelConfig config = ReadBasics(reader, {.has_dense_mlp = false});
  for (const char* key : {"attention_bias", "mlp_bias"}) {
    reader.Require(!reader.Flag(key, false), key, "only false is supported");
  }
  NameAsReleased(config);
  ReadCompressedAttention(reader, config);
  ReadClampedExperts(reader, config);
  ReadLayerKinds(reader, config.layers);
  config.streams = {.count = reader.Count("hc_mult", 4),
                    .iterations = reader.Count("hc_sinkhorn_iters", 20),
                    .eps = static_cast<float>(reader.NotNegative("hc_eps", 1e-6))};
  reader.Require(config.streams.count <= kMostStreams, "hc_mult",
                 absl::StrCat("at most ", kMostStreams, " are supported"));
  reader.Require(config.streams.iterations <= kMostSinkhornRounds, "hc_sinkhorn_iters",
                 absl::StrCat("at most ", kMostSinkhornRounds, " are supported"));
  config.draft_layers = std::min<int>(reader.Count("num_nextn_predict_layers", 1, 0), std::ssize(config.layers));
  for (const std::string& key : reader.Keys()) {
    if (key.starts_with("dspark_")) config.other_drafter = "DSpark";
  }
  return config;
}

}  // namespace moiety
