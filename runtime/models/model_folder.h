// Reads what a model's folder says about the model, apart from its tensors: config.json with --hf-overrides applied,
// generation_config.json, and files that show that the folder cannot be served as it is.
#pragma once

#include <nlohmann/json_fwd.hpp>

#include "runtime/layers/config.h"
#include "runtime/models/config_comparison.h"
#include "runtime/options/options.h"
#include "runtime/weights/formats.h"

namespace moiety {

struct ModelFolder {
  ModelConfig config;
  Quantisation quantisation;
  ServedConfig served;
};

// The folder is `options.model`.
StatusOr<ModelFolder> ReadModelFolder(const EngineOptions& options);

// Reads a config.json or a generation_config.json as it stands.
StatusOr<nlohmann::json> ReadConfigFile(const std::string& path);

}  // namespace moiety
