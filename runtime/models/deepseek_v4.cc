// DeepSeek-V4: hyper-connections, compressed attention, and hash routing in the first layers.
#include <algorithm>
#include <cmath>
#include <map>

#include "kernels/stream_args.h"
#include "runtime/models/families.h"

namespace moiety {
namespace {

constexpr int kFineRatio = 4;  // Blocks this short overlap, and are so many that an indexer selects among them.
constexpr int kCoarseRatio = 128;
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
  // transformers has other names in memory, and saves a mixture of those and the released ones.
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

// What the layers' attention is made from.
struct AttentionParts {
  CompressedConfig windowed;   // A layer without a compressor.
  RopeConfig compressed_rope;  // Replaces the rope in a layer with a compressor.
  IndexerConfig indexer;

  CompressedConfig WithRatio(int ratio) const {
    CompressedConfig attention = windowed;
    attention.compress_ratio = ratio;
    attention.overlapping = ratio == kFineRatio;
    if (ratio > 0) attention.rope = compressed_rope;
    if (ratio == kFineRatio) attention.indexer = indexer;
    return attention;
  }
};

// The released config has one scaling, which applies to the layers with a compressor. The config that transformers
// saves has a section for each of the two ropes.
void ReadBothRopes(ConfigReader& reader, int max_positions, AttentionParts& parts) {
  const int dim = parts.windowed.head_dim;
  const double share = reader.Positive("partial_rotary_factor", 1.0 * reader.Count("qk_rope_head_dim", dim / 8) / dim);
  const int width = static_cast<int>(dim * std::min(share, 2.0));
  const char* key = reader.Has("partial_rotary_factor") ? "partial_rotary_factor" : "qk_rope_head_dim";
  reader.Require(width > 0 && width % 2 == 0 && width <= std::min(dim, parts.indexer.head_dim), key,
                 "the rope's width must be even, and at most head_dim and index_head_dim");
  reader.Require(reader.Count("qk_rope_head_dim", width) == width, "qk_rope_head_dim",
                 "partial_rotary_factor disagrees");

  ConfigReader scaling = reader.Section(reader.Either("rope_parameters", "rope_scaling"));
  const bool saved = scaling.Has("main") && scaling.Has("compress");
  const auto read = [&](const ConfigReader& source, const std::string& theta_key, double theta) {
    ConfigReader section = source.RecordingAs(theta_key);
    theta = reader.Positive(theta_key, saved ? section.Positive("rope_theta", theta) : theta);
    reader.Require(!saved || section.Positive("rope_theta", theta) == theta, theta_key,
                   "the rope parameters hold another value");
    section.Require(section.Positive("partial_rotary_factor", share) == share, "partial_rotary_factor",
                    "the config's own differs");
    RopeConfig rope = ReadScaledRope(reader, section, width, theta, max_positions).rope;
    if (!saved) rope.magnitude = static_cast<float>(section.Positive("attention_factor", 1));
    rope.pairing = RopePairing::kAdjacent;
    return rope;
  };
  parts.windowed.rope = read(scaling.Section("main"), "rope_theta", 1e4);
  parts.compressed_rope = read(saved ? scaling.Section("compress") : scaling, "compress_rope_theta", 1.6e5);
}

AttentionParts ReadCompressedAttention(ConfigReader& reader, int max_positions) {
  const auto head_width = [&](const std::string& key, int fallback) {
    const int width = reader.Count(key, fallback);
    reader.Require(width % 2 == 0 && width <= kWidestHead, key, absl::StrCat("it must be even, up to ", kWidestHead));
    return std::min(width, kWidestHead);
  };
  const auto factor = [&](const std::string& key, std::optional<int> fallback, int64_t other) {
    const int count = reader.Count(key, fallback);
    LimitWidth(reader, key, count * other);
    return count;
  };
  reader.Require(reader.Count("num_key_value_heads", 1) == 1, "num_key_value_heads", "only 1 is supported");
  AttentionParts parts;
  CompressedConfig& attention = parts.windowed;
  attention.head_dim = head_width("head_dim", 512);
  attention.heads = factor("num_attention_heads", {}, attention.head_dim);
  attention.window = reader.Count("sliding_window", 128);
  attention.scale = static_cast<float>(1 / std::sqrt(attention.head_dim));
  attention.query_latent_dim = factor("q_lora_rank", 1024, 1);
  attention.output_groups = reader.Count("o_groups", 8);
  reader.Require(attention.heads % attention.output_groups == 0, "o_groups", "it must divide num_attention_heads");
  attention.output_rank = factor("o_lora_rank", 1024, attention.output_groups);
  parts.indexer.head_dim = head_width("index_head_dim", 128);
  parts.indexer.heads = factor("index_n_heads", 64, parts.indexer.head_dim);
  parts.indexer.top_k = factor("index_topk", 512, 1);
  parts.indexer.pairing = RopePairing::kAdjacent;
  ReadBothRopes(reader, max_positions, parts);
  return parts;
}

// The released config describes the layers with compress_ratios and num_hash_layers, and transformers with layer_types
// and mlp_layer_types. A list may be longer than the model, since it covers draft layers too.
void ReadLayers(ConfigReader& reader, const AttentionParts& parts, std::vector<LayerConfig>& layers) {
  const std::map<std::string, int> kinds = {{"sliding_attention", 0},
                                            {"compressed_sparse_attention", kFineRatio},
                                            {"heavily_compressed_attention", kCoarseRatio}};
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
  for (size_t i = 0; i < layers.size(); ++i) {
    const int usual_ratio = i > 1 && i % 2 == 1 ? kFineRatio : kCoarseRatio;
    int ratio = i < ratios.size() ? ratios[i] : usual_ratio;
    reader.Require(ratio == 0 || ratio == kFineRatio || ratio == kCoarseRatio, "compress_ratios",
                   "only 0, 4 and 128 are supported");
    if (i < types.size()) {
      reader.Require(kinds.contains(types[i]), "layer_types", absl::StrCat("entry ", i, " is not supported"));
      const int typed_ratio = kinds.contains(types[i]) ? kinds.at(types[i]) : 0;
      reader.Require(ratios.empty() || typed_ratio == ratio, "compress_ratios", "layer_types disagrees");
      ratio = typed_ratio;
    }
    const bool hash_routed = i < routers.size() ? routers[i] == "hash_moe" : i < hashed;
    reader.Require(i >= routers.size() || hash_routed || routers[i] == "moe", "mlp_layer_types",
                   "only hash_moe and moe are supported");
    reader.Require(!reader.Has("num_hash_layers") || hash_routed == (i < hashed), "num_hash_layers",
                   "mlp_layer_types disagrees");
    layers[i] = {parts.WithRatio(ratio), MoeLayerConfig{.token_table = hash_routed ? "tid2eid" : ""}};
  }
}

void ReadClampedExperts(ConfigReader& reader, ModelConfig& config) {
  config.moe = ReadExperts(reader, reader.Either("n_routed_experts", "num_local_experts"), "moe_intermediate_size");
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

HyperConnectionsConfig ReadHyperConnections(ConfigReader& reader) {
  const auto names = [](const std::string& stem) {
    return HyperConnectionsConfig::Names{stem + "_fn", stem + "_base", stem + "_scale"};
  };
  HyperConnectionsConfig config = {.streams = reader.Count("hc_mult", 4),
                                   .iterations = reader.Count("hc_sinkhorn_iters", 20),
                                   .eps = static_cast<float>(reader.NotNegative("hc_eps", 1e-6)),
                                   .before_attention = names("hc_attn"),
                                   .before_mlp = names("hc_ffn"),
                                   .before_head = names("hc_head")};
  reader.Require(config.streams <= kMostStreams, "hc_mult", absl::StrCat("at most ", kMostStreams, " are supported"));
  reader.Require(config.iterations <= kMostSinkhornRounds, "hc_sinkhorn_iters",
                 absl::StrCat("at most ", kMostSinkhornRounds, " are supported"));
  return config;
}

DraftConfig ReadDraft(ConfigReader& reader, const AttentionParts& parts, size_t layers) {
  DraftConfig draft;
  for (const std::string& key : reader.Keys()) {
    if (key.starts_with("dspark_")) draft.unsupported_drafter = "DSpark";
  }
  draft.stored.push_back({"mtp.", "the draft head"});
  // Drafting removes that rule and uses only the first head, so the later ones need rules of their own.
  const size_t heads = reader.Count("num_nextn_predict_layers", 1, 0);
  for (size_t index = 1; index < std::min(heads, layers); ++index) {
    draft.stored.push_back({absl::StrCat("mtp.", index, "."), "a later draft head"});
  }
  if (heads == 0) return draft;
  draft.head = DraftHeadConfig{.prefix = "mtp.0.",
                               .input = PerStreamDraftInput{"e_proj", "h_proj"},
                               .layer = {parts.windowed, MoeLayerConfig{}},
                               .token_norm = "enorm",
                               .state_norm = "hnorm",
                               .final_norm = "norm",
                               .vocabulary_copies = {"emb.tok_emb.weight", "head.weight"}};
  return draft;
}

}  // namespace

ModelConfig ReadDeepseekV4(ConfigReader& reader) {
  ModelConfig config = ReadBasics(reader);
  for (const char* key : {"attention_bias", "mlp_bias"}) {
    reader.Require(!reader.Flag(key, false), key, "only false is supported");
  }
  const AttentionParts attention = ReadCompressedAttention(reader, config.max_positions);
  ReadClampedExperts(reader, config);
  NameAsReleased(config);
  ReadLayers(reader, attention, config.layers);
  config.hyper_connections = ReadHyperConnections(reader);
  config.draft = ReadDraft(reader, attention, config.layers.size());
  return config;
}

}  // namespace moiety
