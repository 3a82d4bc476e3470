// DeepSeek-V3.2 and GLM-5: DeepSeek-V3 with an indexer, whose selection later layers may reuse.
#include <absl/strings/ascii.h>

#include <algorithm>
#include <optional>

#include "runtime/models/families.h"

namespace moiety {
namespace {

constexpr const char* kTypesKey = "indexer_types";
constexpr const char* kPatternKey = "index_topk_pattern";
constexpr const char* kFrequencyKey = "index_topk_freq";
constexpr const char* kOffsetKey = "index_skip_topk_offset";
constexpr int64_t kWidestIndexer = 1 << 17;

// Which layers select, according to `key`.
struct Schedule {
  std::string key;
  std::vector<bool> selects;
};

// A list of "full" and "shared", or for a pattern also a string of their first letters, which may stop short.
Schedule ReadListedSchedule(ConfigReader& reader, const std::string& key, size_t layers) {
  const bool pattern = key == kPatternKey;
  Schedule schedule{key};
  for (const std::string& text : reader.Texts(key)) {
    std::string letters = absl::AsciiStrToLower(text);
    const bool word = letters == "full" || letters == "shared";
    reader.Require(word || (pattern && letters.find_first_not_of("fs") == std::string::npos), key,
                   pattern ? "it must hold only the letters F and S" : R"(each layer must be "full" or "shared")");
    if (word) letters.resize(1);
    for (const char letter : letters) schedule.selects.push_back(letter == 'f');
  }
  reader.Require(pattern || schedule.selects.size() >= layers, key, "it must name every layer");
  schedule.selects.resize(layers, true);
  return schedule;
}

Schedule ReadPeriodicSchedule(ConfigReader& reader, size_t layers) {
  const int frequency = std::max(reader.Count(kFrequencyKey, 1, 0), 1);
  const int offset = reader.Count(kOffsetKey, 2, 0);
  Schedule schedule{offset == 0 ? kOffsetKey : kFrequencyKey};
  for (int layer = 0; layer < static_cast<int>(layers); ++layer) {
    schedule.selects.push_back(std::max(layer - offset + 1, 0) % frequency == 0);
  }
  return schedule;
}

// From the keys that are `given`, if any is. A pattern replaces the period, and both must agree with the list of types.
template <typename Given>
std::optional<Schedule> ReadSchedule(ConfigReader& reader, size_t layers, const Given& given) {
  std::optional<Schedule> schedule;
  if (given(kPatternKey) && reader.Has(kPatternKey)) {
    schedule = ReadListedSchedule(reader, kPatternKey, layers);
  } else if (given(kPatternKey) || given(kFrequencyKey) || (given(kOffsetKey) && reader.Has(kFrequencyKey))) {
    schedule = ReadPeriodicSchedule(reader, layers);
  }
  if (!given(kTypesKey) || !reader.Has(kTypesKey)) return schedule;
  Schedule types = ReadListedSchedule(reader, kTypesKey, layers);
  if (schedule) {
    const auto differs = std::mismatch(types.selects.begin(), types.selects.end(), schedule->selects.begin()).first;
    reader.Require(differs == types.selects.end(), schedule->key,
                   absl::StrCat(kTypesKey, " says otherwise of layer ", differs - types.selects.begin(),
                                "; to change which layers select, pass just one of them in --hf-overrides"));
  }
  return types;
}

// The checkpoint's config says which layers have an indexer. An override changes only which of them select.
void ReadReuse(ConfigReader& reader, ModelConfig& config) {
  const size_t layers = config.layers.size();
  for (const char* key : {kTypesKey, kPatternKey, kFrequencyKey, kOffsetKey}) reader.Has(key);  // Each may be set.
  ConfigReader stored = reader.Stored();
  const Schedule saved = ReadSchedule(stored, layers, [&](const char* key) {
                           return stored.Has(key);
                         }).value_or(Schedule{kTypesKey, std::vector<bool>(layers, true)});
  const Schedule wanted =
      ReadSchedule(reader, layers, [&](const char* key) { return reader.Overridden(key); }).value_or(saved);
  config.indexer.unmarked = !stored.Has(kTypesKey);
  reader.Require(wanted.selects[0], wanted.key, "the first layer has no earlier selection to reuse");
  for (size_t index = 0; index < layers; ++index) {
    LayerConfig& layer = config.layers[index];
    layer.selects = wanted.selects[index];
    layer.has_indexer = saved.selects[index] || (config.indexer.unmarked && layer.selects);
    reader.Require(layer.has_indexer || !layer.selects, wanted.key,
                   absl::StrCat("that asks layer ", index, " to select, and it has no indexer: the checkpoint's ",
                                kTypesKey, " marks it shared"));
    reader.Require(reader.Flag("use_index_cache", true) || layer.selects, "use_index_cache",
                   absl::StrCat(wanted.key, " has layer ", index, " reuse a selection"));
  }
  reader.Flag("index_share_for_mtp_iteration", false);  // The draft head always selects, which changes no output.
}

void ReadMlpKinds(ConfigReader& reader, ModelConfig& config) {
  for (const std::string& type : reader.Texts("layer_types")) {
    reader.Require(type == "deepseek_sparse_attention", "layer_types", "only deepseek_sparse_attention is supported");
  }
  reader.Require(!reader.Flag("mlp_bias", false), "mlp_bias", "this family has no biases in its MLPs");
  const std::string key = "mlp_layer_types";
  const std::vector<std::string> types = reader.Texts(key);
  reader.Require(!reader.Has(key) || types.size() >= config.layers.size(), key, "it must name every layer");
  for (size_t index = 0; index < std::min(types.size(), config.layers.size()); ++index) {
    reader.Require(types[index] == "dense" || types[index] == "sparse", key,
                   R"(each layer must be "dense" or "sparse")");
    config.layers[index].moe = types[index] == "sparse";
  }
}

struct SparseDefaults {
  DeepseekV3Defaults rest;
  int index_heads = 0;
  bool adjacent_index_rope = false;
};

ModelConfig ReadSparseModel(ConfigReader& reader, const SparseDefaults& defaults) {
  ModelConfig config = ReadLikeDeepseekV3(reader, defaults.rest);
  reader.Require(config.attention.query_latent_dim > 0, "q_lora_rank", "the indexer reads the query's latent");
  IndexerConfig& indexer = config.indexer;
  indexer.heads = reader.Count("index_n_heads", defaults.index_heads);
  indexer.head_dim = reader.Count("index_head_dim", 128);
  reader.Require(indexer.head_dim >= config.rope.width(), "index_head_dim", "it must be at least qk_rope_head_dim");
  reader.Require(int64_t{indexer.heads} * indexer.head_dim <= kWidestIndexer, "index_n_heads",
                 absl::StrCat("the indexer's heads may be at most ", kWidestIndexer, " wide in all"));
  indexer.top_k = std::min(reader.Count("index_topk", 2048), config.max_positions);
  const bool adjacent = reader.Flag("indexer_rope_interleave", defaults.adjacent_index_rope);
  indexer.pairing = adjacent ? RopePairing::kAdjacent : RopePairing::kHalfSplit;
  ReadMlpKinds(reader, config);
  ReadReuse(reader, config);
  return config;
}

}  // namespace

ModelConfig ReadDeepseekV32(ConfigReader& reader) { return ReadSparseModel(reader, {.index_heads = 64}); }

ModelConfig ReadGlmMoeDsa(ConfigReader& reader) {
  return ReadSparseModel(
      reader, {.rest = {.eps = 1e-5, .groups = 1, .top_groups = 1}, .index_heads = 32, .adjacent_index_rope = true});
}

}  // namespace moiety
