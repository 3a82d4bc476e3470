// DeepSeek-V3.2 and GLM-5: DeepSeek-V3 with an indexer, whose selection later layers may reuse.
#include <absl/strings/ascii.h>

#include <algorithm>
#include <optional>
#include <variant>

#include "runtime/models/families.h"

namespace moiety {
namespace {

constexpr const char* kTypesKey = "indexer_types";
constexpr const char* kPatternKey = "index_topk_pattern";
constexpr const char* kFrequencyKey = "index_topk_freq";
constexpr const char* kOffsetKey = "index_skip_topk_offset";

// Which layers make a selection of their own, and the config key that said so.
struct Schedule {
  std::string key;
  std::vector<bool> selects;
};

// Reads a list of "full" (selects) and "shared" (reuses). A pattern may also be a string of their first letters, and
// may be shorter than the model.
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

// Reads the schedule from those keys for which `given` is true, if there are any. A pattern takes precedence over a
// frequency, and either must agree with the list of types.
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

// Makes every layer sparse. The checkpoint's own config says which layers have an indexer, and --hf-overrides can only
// change which of those select.
void ReadSparseLayers(ConfigReader& reader, const IndexerConfig& indexer, ModelConfig& config) {
  const size_t layers = config.layers.size();
  for (const char* key : {kTypesKey, kPatternKey, kFrequencyKey, kOffsetKey}) reader.Has(key);  // Allows overrides.
  ConfigReader stored = reader.Stored();
  const Schedule saved = ReadSchedule(stored, layers, [&](const char* key) {
                           return stored.Has(key);
                         }).value_or(Schedule{kTypesKey, std::vector<bool>(layers, true)});
  const Schedule wanted =
      ReadSchedule(reader, layers, [&](const char* key) { return reader.Overridden(key); }).value_or(saved);
  // Without the list of types, a checkpoint may or may not hold indexers for the layers that reuse a selection.
  const bool listed = stored.Has(kTypesKey);
  reader.Require(wanted.selects[0], wanted.key, "the first layer has no earlier selection to reuse");
  for (size_t index = 0; index < layers; ++index) {
    SparseConfig sparse{.indexer = indexer, .selects = wanted.selects[index]};
    if (!listed) sparse.unused_weights = SparseConfig::UnusedWeights::kSkippedIfPresent;
    if (saved.selects[index]) sparse.unused_weights = SparseConfig::UnusedWeights::kLoaded;
    std::get<MlaConfig>(config.layers[index].attention).sparse = sparse;
    reader.Require(!sparse.selects || saved.selects[index] || !listed, wanted.key,
                   absl::StrCat("that asks layer ", index, " to select, and it has no indexer: the checkpoint's ",
                                kTypesKey, " marks it shared"));
    reader.Require(reader.Flag("use_index_cache", true) || sparse.selects, "use_index_cache",
                   absl::StrCat(wanted.key, " has layer ", index, " reuse a selection"));
  }
  reader.Flag("index_share_for_mtp_iteration", false);  // The draft head always selects, which changes no output.
}

void ReadMlpKinds(ConfigReader& reader, ModelConfig& config) {
  for (const std::string& type : reader.Texts("layer_types")) {
    reader.Require(type == "deepseek_sparse_attention", "layer_types", "only deepseek_sparse_attention is supported");
  }
  reader.Require(!reader.Flag("mlp_bias", false), "mlp_bias", "this family has no biases in its MLPs");
  ReadMlpLayerTypes(reader, config);
}

struct SparseDefaults {
  DeepseekV3Defaults rest;
  int index_heads = 0;
  bool adjacent_index_rope = false;
};

ModelConfig ReadSparseModel(ConfigReader& reader, const SparseDefaults& defaults) {
  ModelConfig config = ReadLikeDeepseekV3(reader, defaults.rest);
  const MlaConfig attention = std::get<MlaConfig>(config.layers.front().attention);
  reader.Require(attention.query_latent_dim > 0, "q_lora_rank", "the indexer reads the query's latent");
  IndexerConfig indexer;
  indexer.heads = reader.Count("index_n_heads", defaults.index_heads);
  indexer.head_dim = reader.Count("index_head_dim", 128);
  reader.Require(indexer.head_dim >= attention.rope.width(), "index_head_dim", "it must be at least qk_rope_head_dim");
  LimitWidth(reader, "index_n_heads", int64_t{indexer.heads} * indexer.head_dim);
  indexer.top_k = reader.Count("index_topk", 2048);
  const bool adjacent = reader.Flag("indexer_rope_interleave", defaults.adjacent_index_rope);
  indexer.pairing = adjacent ? RopePairing::kAdjacent : RopePairing::kHalfSplit;
  ReadMlpKinds(reader, config);
  ReadSparseLayers(reader, indexer, config);
  config.draft = ReadDeepseekV3Draft(reader, config);
  return config;
}

}  // namespace

ModelConfig ReadDeepseekV32(ConfigReader& reader) { return ReadSparseModel(reader, {.index_heads = 64}); }

ModelConfig ReadGlmMoeDsa(ConfigReader& reader) {
  return ReadSparseModel(
      reader, {.rest = {.eps = 1e-5, .groups = 1, .top_groups = 1}, .index_heads = 32, .adjacent_index_rope = true});
}

}  // namespace moiety
