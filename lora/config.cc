#include "lora/config.h"

#include <absl/strings/ascii.h>
#include <absl/strings/numbers.h>
#include <absl/strings/str_split.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <map>
#include <set>

#include "core/json.h"
#include "core/text.h"

namespace moiety {
namespace {

constexpr int kLargestRank = 1 << 20;
constexpr double kLargestAlpha = 1e30;
constexpr const char* kMergeIt = "merge the adapter into the model with merge_and_unload() and serve that";

// These fields are named like those that select a LoRA variant, but are applied or have no effect after training.
constexpr std::array<std::string_view, 8> kHarmless = {"use_rslora",     "eva_config",     "corda_config",
                                                       "loftq_config",   "lora_ga_config", "megatron_config",
                                                       "runtime_config", "use_cache"};

// What a pass over the text finds. The parsed document sorts its keys, but the first matching key of a pattern wins.
struct KeyScan {
  std::map<std::string, std::vector<std::string>> of_field;
  std::set<std::string> b_layouts;  // The values of "lora_B_layout", which Unsloth writes at several depths.
  bool by_unsloth = false;          // Unsloth adds keys of its own, such as "unsloth_fixed" within "auto_mapping".
};

KeyScan ScanKeys(std::string_view text) {
  KeyScan scan;
  std::string field;
  std::string key;
  const Json ignored = Json::parse(text, [&](int depth, Json::parse_event_t event, const Json& parsed) {
    if (event == Json::parse_event_t::key) {
      key = parsed.get<std::string>();
      scan.by_unsloth |= key.starts_with("unsloth");
      if (depth == 1) field = key;
      if (depth == 2) scan.of_field[field].push_back(key);
    } else if (event == Json::parse_event_t::value && key == "lora_B_layout" && !parsed.is_null()) {
      scan.b_layouts.insert(parsed.is_string() ? parsed.get<std::string>() : parsed.dump());
    }
    return true;
  });
  return scan;
}

// Null for a field that is absent or null.
const Json* Field(const Json& json, const char* name) {
  const auto found = json.find(name);
  return found == json.end() || found->is_null() ? nullptr : &*found;
}

Status Wrong(const std::string& name, const Json& value, const char* expected) {
  return Invalid("\"", name, "\" must be ", expected, ", not ",
                 Quoted(value.is_string() ? value.get<std::string>() : value.dump()));
}

bool IsSet(const Json& value) { return !value.empty() && value != false; }
bool IsRank(const Json& value) {
  const double rank = value.is_number() ? value.get<double>() : 0;
  return rank >= 1 && rank <= kLargestRank && rank == std::floor(rank);
}
bool IsAlpha(const Json& value) { return value.is_number() && std::abs(value.get<double>()) < kLargestAlpha; }

Status ReadFlag(const Json& json, const char* name, bool& flag) {
  const Json* value = Field(json, name);
  if (value != nullptr && !value->is_boolean()) return Wrong(name, *value, "true or false");
  flag = value != nullptr && value->get<bool>();
  return OkStatus();
}

// A lone value counts as a list of one.
Json ListOf(const Json& json, const char* name) {
  const Json* value = Field(json, name);
  if (value == nullptr) return Json::array();
  return value->is_array() ? *value : Json::array({*value});
}

StatusOr<std::vector<std::string>> ReadNames(const Json& json, const char* name) {
  std::vector<std::string> names;
  for (const Json& item : ListOf(json, name)) {
    if (!item.is_string()) return Wrong(name, item, "a list of names");
    if (!item.get_ref<const std::string&>().empty()) names.push_back(item.get<std::string>());
  }
  return names;
}

StatusOr<PathSet> ReadPaths(const Json& json, const char* name) {
  ASSIGN_OR_RETURN(std::vector<std::string> names, ReadNames(json, name));
  return !names.empty() && json[name].is_string() ? PathSet::Expression(names[0]) : PathSet(std::move(names));
}

StatusOr<PatternMap> ReadPatterns(const Json& json, const char* name, KeyScan& scan, bool ranks) {
  const Json* patterns = Field(json, name);
  if (patterns == nullptr) return PatternMap();
  if (!patterns->is_object()) return Wrong(name, *patterns, "an object");
  PatternMap::Entries entries;
  for (const std::string& key : scan.of_field[name]) {
    const Json& value = patterns->at(key);
    if (!(ranks ? IsRank(value) : IsAlpha(value))) {
      return Wrong(name, value, ranks ? "an object of positive whole numbers" : "an object of numbers");
    }
    entries.emplace_back(key, value.get<double>());
  }
  StatusOr<PatternMap> map = PatternMap::Make(entries);
  if (!map.ok()) return Invalid("\"", name, "\" ", map.status().message());
  return map;
}

Status RefuseRewrittenBase(const Json& json) {
  const Json* value = Field(json, "init_lora_weights");
  if (value == nullptr || value->is_boolean()) return OkStatus();
  if (!value->is_string()) return Wrong("init_lora_weights", *value, "true, false or a name");
  const std::string method = absl::AsciiStrToLower(value->get<std::string>());
  if (method == "gaussian" || method == "eva" || method == "orthogonal" || method == "mica") return OkStatus();
  return Invalid("\"init_lora_weights\" is ", Quoted(value->get<std::string>()),
                 ": PiSSA, OLoRA, CorDA, LoftQ and their like rewrite the base weights, so the adapter does not fit "
                 "the original model. Convert it with save_pretrained(path_initial_model_for_weight_conversion=...); "
                 "or, if the model being served is the rewritten one, set the field to true");
}

Status RefuseVariants(const Json& json) {
  if (const Json* type = Field(json, "peft_type"); type != nullptr && *type != "LORA") {
    return Wrong("peft_type", *type, "\"LORA\", the only method that is served");
  }
  if (const Json* bias = Field(json, "bias"); bias != nullptr && *bias != "none") {
    return Invalid(Wrong("bias", *bias, "\"none\"").message(), ": trained base biases are not applied; ", kMergeIt,
                   ", or, if the model has no biases, set the field to \"none\"");
  }
  for (const auto& [name, value] : json.items()) {
    if (!IsSet(value) || std::ranges::find(kHarmless, name) != kHarmless.end()) continue;
    if (name == "use_dora") return Invalid("\"use_dora\" is set, but DoRA is not applied; ", kMergeIt);
    if (name == "trainable_token_indices") {
      return Invalid("\"trainable_token_indices\" is set, but single embedding rows are not replaced; train with the ",
                     "embedding in modules_to_save, or ", kMergeIt);
    }
    if (name == "alora_invocation_tokens" || name == "layer_replication" || name.starts_with("use_") ||
        name.ends_with("_config")) {
      return Invalid(Quoted(name), " is set, but that variant of LoRA is not applied; train without it, or remove ",
                     "the field if it changes nothing at inference");
    }
  }
  return RefuseRewrittenBase(json);
}

Status ReadScales(const Json& json, KeyScan& scan, AdapterConfig& config) {
  // PEFT would assume 8 for either, and a forgotten alpha would then change every scale in silence.
  for (const char* name : {"r", "lora_alpha"}) {
    if (Field(json, name) == nullptr) return Invalid("\"", name, "\" is missing; give the value used in training");
  }
  if (!IsRank(json["r"])) return Wrong("r", json["r"], "a positive whole number");
  if (!IsAlpha(json["lora_alpha"])) return Wrong("lora_alpha", json["lora_alpha"], "a number");
  config.rank = json["r"].get<int>();
  config.alpha = json["lora_alpha"].get<double>();
  RETURN_IF_ERROR(ReadFlag(json, "use_rslora", config.use_rslora));
  RETURN_IF_ERROR(ReadFlag(json, "lora_bias", config.lora_bias));
  ASSIGN_OR_RETURN(config.rank_pattern, ReadPatterns(json, "rank_pattern", scan, true));
  ASSIGN_OR_RETURN(config.alpha_pattern, ReadPatterns(json, "alpha_pattern", scan, false));
  return OkStatus();
}

Status ReadTargets(const Json& json, AdapterConfig& config) {
  ASSIGN_OR_RETURN(const std::vector<std::string> modules, ReadNames(json, "target_modules"));
  config.all_linear = modules.size() == 1 && absl::AsciiStrToLower(modules[0]) == "all-linear";
  if (!config.all_linear) {
    ASSIGN_OR_RETURN(config.target_modules, ReadPaths(json, "target_modules"));
  }
  ASSIGN_OR_RETURN(config.exclude_modules, ReadPaths(json, "exclude_modules"));
  ASSIGN_OR_RETURN(std::vector<std::string> parameters, ReadNames(json, "target_parameters"));
  config.target_parameters = PathSet(std::move(parameters));
  for (const Json& layer : ListOf(json, "layers_to_transform")) {
    if (!layer.is_number_integer()) return Wrong("layers_to_transform", layer, "a list of layer numbers");
    config.layers_to_transform.push_back(layer.get<int64_t>());
  }
  ASSIGN_OR_RETURN(config.layers_pattern, ReadNames(json, "layers_pattern"));
  ASSIGN_OR_RETURN(config.modules_to_save, ReadNames(json, "modules_to_save"));
  return ReadFlag(json, "ensure_weight_tying", config.ensure_weight_tying);
}

Status ReadFusedLayout(const Json& json, const KeyScan& scan, AdapterConfig& config) {
  if (const Json* version = Field(json, "peft_version"); version != nullptr && version->is_string()) {
    const std::vector<std::string> pieces = absl::StrSplit(version->get<std::string>(), absl::ByAnyChar(".r@+"));
    std::array<int, 3> numbers = {};
    bool readable = pieces.size() >= numbers.size();
    for (size_t i = 0; readable && i < numbers.size(); ++i) readable = absl::SimpleAtoi(pieces[i], &numbers[i]);
    if (readable) config.peft_version = numbers;
  }
  for (const std::string& layout : scan.b_layouts) {
    if (layout != "rank_major" && layout != "grouped_by_expert") {
      return Wrong("lora_B_layout", layout, "\"rank_major\" or \"grouped_by_expert\"");
    }
  }
  if (scan.b_layouts.size() > 1) return Invalid("\"lora_B_layout\" is given with both values; keep one");
  if (scan.b_layouts.contains("grouped_by_expert")) config.b_layout = BLayout::kByExpert;
  if (scan.b_layouts.empty() && scan.by_unsloth) config.b_layout = BLayout::kUnknown;
  return OkStatus();
}

StatusOr<AdapterConfig> Parse(std::string_view text) {
  ASSIGN_OR_RETURN(const Json json, ParseJson(text));
  if (!json.is_object()) return Invalid("must hold a JSON object");
  RETURN_IF_ERROR(RefuseVariants(json));
  KeyScan scan = ScanKeys(text);
  AdapterConfig config;
  RETURN_IF_ERROR(ReadScales(json, scan, config));
  RETURN_IF_ERROR(ReadTargets(json, config));
  RETURN_IF_ERROR(ReadFusedLayout(json, scan, config));
  return config;
}

// The first number in the path that follows one of `containers`, or simply the first if there are no containers.
std::optional<int64_t> LayerNumber(std::string_view path, const std::vector<std::string>& containers) {
  const std::vector<std::string> segments = absl::StrSplit(absl::string_view(path.data(), path.size()), '.');
  for (size_t i = 1; i < segments.size(); ++i) {
    int64_t number = 0;
    const bool named = containers.empty() || std::ranges::find(containers, segments[i - 1]) != containers.end();
    if (named && absl::SimpleAtoi(segments[i], &number)) return number;
  }
  return std::nullopt;
}

}  // namespace

std::optional<bool> AdapterConfig::Reverses(bool transposed_experts) const {
  if (!peft_version) return std::nullopt;
  if (transposed_experts) return *peft_version == std::array{0, 19, 0};
  return *peft_version < std::array{0, 19, 1};
}

Scaling AdapterConfig::ScalingOf(std::string_view path) const {
  const double own_rank = rank_pattern.Find(path).value_or(rank);
  const double own_alpha = alpha_pattern.Find(path).value_or(alpha);
  return {static_cast<int>(own_rank), static_cast<float>(own_alpha / (use_rslora ? std::sqrt(own_rank) : own_rank))};
}

Targeted AdapterConfig::TargetsModule(std::string_view path) const {
  if (exclude_modules.Contains(path) || SavesModule(path)) return Targeted::kNo;
  if (!exclude_modules.readable() || !target_modules.readable()) return Targeted::kUnknown;
  if (!all_linear && !target_modules.given()) return Targeted::kUnknown;
  if (!all_linear && !target_modules.Contains(path)) return Targeted::kNo;
  if (layers_to_transform.empty()) return Targeted::kYes;
  if (!all_linear) {
    const std::optional<int> entry = target_modules.Find(path);
    if (!entry || target_modules.names()[*entry] == path) return Targeted::kYes;
  }
  const std::optional<int64_t> layer = LayerNumber(path, layers_pattern);
  if (!layer) return Targeted::kUnknown;
  return std::ranges::find(layers_to_transform, *layer) != layers_to_transform.end() ? Targeted::kYes : Targeted::kNo;
}

std::optional<int> AdapterConfig::SavesModule(std::string_view path) const {
  for (int i = 0; i < std::ssize(modules_to_save); ++i) {
    if (path.ends_with(modules_to_save[i])) return i;
  }
  return std::nullopt;
}

StatusOr<AdapterConfig> ParseAdapterConfig(std::string_view text) {
  StatusOr<AdapterConfig> config = Parse(text);
  if (!config.ok()) return WithContext(config.status(), "adapter_config.json");
  return config;
}

}  // namespace moiety
