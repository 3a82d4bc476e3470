// Both configs are read into a ModelConfig, and those decide whether the computation is the same. The values that the
// readers recorded only serve to name the keys, so a key that is hard to name is still refused.
#include "runtime/models/config_comparison.h"

#include <absl/strings/str_join.h>

#include <algorithm>
#include <utility>
#include <variant>
#include <vector>

#include "core/json.h"
#include "runtime/models/families.h"

namespace moiety {
namespace {

constexpr size_t kMostNamedKeys = 6;
constexpr size_t kLongestNamedValue = 200;

// The keys behind the fields that ReadComputation clears, and those that are only checked.
constexpr const char* kKeysWithoutEffect[] = {"max_position_embeddings",
                                              "dtype",
                                              "torch_dtype",
                                              "eos_token_id",
                                              "hidden_act",
                                              "num_nextn_predict_layers",
                                              "mtp_num_hidden_layers",
                                              "transformers_weights",
                                              "model_type",
                                              "media_placeholder_token_id",
                                              "image_token_id",
                                              "video_token_id"};

struct Computation {
  std::string model_type;
  ModelConfig config;
  ConfigFindings findings;
};

// The part of a config that describes the text model.
template <typename Config>
Config& TextPart(Config& config) {
  return config.contains(kTextConfig) && config[kTextConfig].is_object() ? config[kTextConfig] : config;
}

StatusOr<Computation> ReadComputation(const Json& json, const Json& stored) {
  Computation computation;
  ConfigReader reader(json, computation.findings, &stored);
  ModelConfig& config = computation.config;
  config = ReadModelConfig(reader);
  RETURN_IF_ERROR(computation.findings.status);

  // These change no logit. So a Kimi K2.5 equals its text model, which transformers runs as a DeepSeek-V3.
  computation.model_type = std::exchange(config.model_type, "");
  config.names = {};
  config.renames.clear();
  config.vision = {};
  config.max_positions = 0;
  config.stored_in_bf16 = false;
  config.eos_token_ids.clear();
  config.draft = {};
  for (LayerConfig& layer : config.layers) {
    auto* latent = std::get_if<MlaConfig>(&layer.attention);
    if (latent != nullptr && latent->sparse) latent->sparse->unused_weights = SparseConfig::UnusedWeights::kAbsent;
  }
  for (const char* key : kKeysWithoutEffect) computation.findings.values.erase(key);
  return computation;
}

StatusOr<Computation> ReadPushed(std::string_view text, const Json& stored, const Json& effective) {
  ASSIGN_OR_RETURN(Json pushed, ParseConfig(std::string(text)));
  if (!pushed.is_object()) return Invalid("it is not a JSON object");
  // An override of model_type says that the checkpoint's name for its family is an alias.
  if (pushed["model_type"] == stored.value("model_type", Json())) pushed["model_type"] = effective["model_type"];
  // No trainer writes this key of Moiety's into a checkpoint, so its absence says nothing about the trainer's epsilon.
  if (const Json& ours = TextPart(effective); ours.contains("latent_norm_eps"))
    TextPart(pushed).emplace("latent_norm_eps", ours["latent_norm_eps"]);
  return ReadComputation(pushed, pushed);
}

std::string Difference(const std::string& path, const std::string& pushed, const std::string& served) {
  return absl::StrCat(path, " is ", pushed.substr(0, kLongestNamedValue), " in the pushed config and ",
                      served.substr(0, kLongestNamedValue), " in the engine's");
}

std::vector<std::string> Differences(const Computation& pushed, const Computation& served) {
  const auto& theirs = pushed.findings.values;
  const auto& ours = served.findings.values;
  std::vector<std::string> in_both;
  std::vector<std::string> in_one;
  for (const auto& [key, value] : theirs) {
    const auto own = ours.find(key);
    if (own == ours.end()) {
      in_one.push_back(Difference(value.path, value.text, "not set"));
    } else if (own->second.text != value.text) {
      in_both.push_back(Difference(value.path, value.text, own->second.text));
    }
  }
  for (const auto& [key, value] : ours) {
    if (!theirs.contains(key)) in_one.push_back(Difference(value.path, "not set", value.text));
  }
  // A key that only one side has is most often a list that transformers writes out in full, with no change of meaning.
  return in_both.empty() ? in_one : in_both;
}

}  // namespace

Status CheckSameComputation(const ServedConfig& served, std::string_view pushed) {
  ASSIGN_OR_RETURN(const Json stored, ParseJson(served.stored));
  ASSIGN_OR_RETURN(const Json effective, ParseJson(served.effective));
  ASSIGN_OR_RETURN(const Computation ours, ReadComputation(effective, stored));
  const StatusOr<Computation> theirs = ReadPushed(pushed, stored, effective);
  RETURN_IF_ERROR(WithContext(theirs.status(), "the pushed config"));
  if (theirs->config == ours.config) return OkStatus();
  std::vector<std::string> differences = Differences(*theirs, ours);
  if (theirs->model_type != ours.model_type) {
    differences.insert(differences.begin(),
                       Difference("model_type", Json(theirs->model_type).dump(), Json(ours.model_type).dump()));
  }
  differences.resize(std::min(differences.size(), kMostNamedKeys));
  return Invalid("the pushed config computes otherwise than the engine: ", absl::StrJoin(differences, "; "));
}

}  // namespace moiety
