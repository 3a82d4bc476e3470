#include "runtime/models/model_folder.h"

#include <algorithm>
#include <filesystem>
#include <set>

#include "core/files.h"
#include "core/json.h"
#include "core/text.h"
#include "runtime/models/families.h"
#include "runtime/models/quantisation.h"

namespace moiety {
namespace {

bool Exists(const std::string& path) {
  std::error_code ignored;
  return std::filesystem::exists(path, ignored);
}

// transformers applies an adapter that lies in the model's folder, so the folder's owner expects the adapted model.
Status RefuseUnservedAdapter(const EngineOptions& options) {
  const std::string& folder = options.model;
  if (!Exists(folder + "/adapter_config.json")) return OkStatus();
  if (!Exists(folder + "/config.json")) {
    return Invalid("--model ", folder,
                   " has adapter_config.json but no config.json, so it is an adapter. Pass its base ",
                   "model as --model, and add --lora-modules NAME=", folder);
  }
  const auto is_this_folder = [&folder](const NamedAdapter& adapter) {
    std::error_code ignored;
    return std::filesystem::equivalent(adapter.folder, folder, ignored);
  };
  if (options.dummy_weights || std::ranges::any_of(options.lora_modules, is_this_folder)) return OkStatus();
  return Invalid("--model ", folder, " also holds an adapter (adapter_config.json), which transformers would apply. ",
                 "To serve it, add --lora-modules NAME=", folder, " and ask for the adapter NAME in each request. To ",
                 "serve only the base model, move the adapter's files to another folder");
}

// Merges objects key by key. Unlike in a JSON merge patch, null is a value and does not remove the key.
void Override(Json& config, const Json& overrides) {
  for (const auto& [key, value] : overrides.items()) {
    if (value.is_object() && config[key].is_object()) {
      Override(config[key], value);
    } else {
      config[key] = value;
    }
  }
}

StatusOr<Json> WithOverrides(Json config, const std::string& hf_overrides) {
  if (hf_overrides.empty()) return config;
  const StatusOr<Json> overrides = ParseJson(hf_overrides);
  RETURN_IF_ERROR(WithContext(overrides.status(), "--hf-overrides"));
  if (!overrides->is_object()) return Invalid("--hf-overrides must be a JSON object");
  Override(config, *overrides);
  return config;
}

// The keys of a config, and those of its text model after "text_config.".
std::set<std::string> KeysOf(const Json& config) {
  std::set<std::string> keys;
  for (const auto& [key, value] : config.items()) {
    keys.insert(key);
    if (key != kTextConfig || !value.is_object()) continue;
    for (const auto& inner : value.items()) keys.insert(absl::StrCat(key, ".", inner.key()));
  }
  return keys;
}

// A new key that the family never looked up is probably misspelt, and would otherwise have no effect.
Status RefuseUnreadOverrides(const Json& stored, const Json& effective, const std::set<std::string>& asked,
                             const std::string& model_type) {
  const std::set<std::string> stored_keys = KeysOf(stored);
  for (const std::string& key : KeysOf(effective)) {
    if (stored_keys.contains(key) || asked.contains(key)) continue;
    const bool misplaced = asked.contains(absl::StrCat(kTextConfig, ".", key));
    return Invalid(
        "--hf-overrides sets ", Quoted(key), ", which means nothing to a ", model_type, " model",
        misplaced ? "; put it inside \"text_config\"" : DidYouMean(key, std::vector(asked.begin(), asked.end())));
  }
  return OkStatus();
}

// Chat models often list their end-of-turn token only in generation_config.json.
Status AddGenerationStops(const std::string& folder, std::vector<int32_t>& eos_token_ids) {
  const std::string path = folder + "/generation_config.json";
  if (!Exists(path)) return OkStatus();
  ASSIGN_OR_RETURN(const Json json, ReadConfigFile(path));
  ConfigFindings findings;
  for (const int32_t token : ConfigReader(json, findings).Numbers("eos_token_id")) {
    if (std::ranges::count(eos_token_ids, token) == 0) eos_token_ids.push_back(token);
  }
  return WithContext(findings.status, path);
}

}  // namespace

StatusOr<Json> ReadConfigFile(const std::string& path) {
  ASSIGN_OR_RETURN(std::string text, ReadFile(path));
  StatusOr<Json> json = ParseConfig(std::move(text));
  RETURN_IF_ERROR(WithContext(json.status(), path));
  if (!json->is_object()) return Invalid(path, " is not a JSON object");
  return json;
}

StatusOr<ModelFolder> ReadModelFolder(const EngineOptions& options) {
  RETURN_IF_ERROR(RefuseForeignFiles(options.model));
  if (std::error_code ignored; !std::filesystem::is_directory(options.model, ignored)) {
    return absl::NotFoundError(
        absl::StrCat("--model ", options.model, " is not a folder; fetch a hub model first with `hf download`"));
  }
  RETURN_IF_ERROR(RefuseUnservedAdapter(options));
  const std::string path = options.model + "/config.json";
  ASSIGN_OR_RETURN(const Json stored, ReadConfigFile(path));
  ASSIGN_OR_RETURN(const Json effective, WithOverrides(stored, options.hf_overrides));

  ModelFolder folder{.served = {stored.dump(), effective.dump()}};
  ConfigFindings findings;
  ConfigReader reader(effective, findings, &stored);
  const bool quantised_inside = stored.contains(kTextConfig) && !reader.Has("quantization_config");
  ConfigReader holder = quantised_inside ? reader.Section(kTextConfig) : reader;
  folder.quantisation = ReadQuantisation(holder);
  folder.config = ReadModelConfig(reader);
  RETURN_IF_ERROR(WithContext(findings.status, options.hf_overrides.empty() ? path : path + " with --hf-overrides"));
  RETURN_IF_ERROR(RefuseUnreadOverrides(stored, effective, findings.asked, folder.config.model_type));
  RETURN_IF_ERROR(ReadModelOptimizerFile(options.model, folder.quantisation));
  if (folder.quantisation.compressed_tensors || folder.quantisation.model_optimizer)
    folder.config.scale_leaf = "weight_scale";
  if (options.quantise_to_fp8) RETURN_IF_ERROR(QuantiseToFp8(folder.quantisation));
  RETURN_IF_ERROR(AddGenerationStops(options.model, folder.config.eos_token_ids));
  return folder;
}

}  // namespace moiety
