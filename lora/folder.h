// Adapters on disk, and the names that they go by.
#pragma once

#include <string>

#include "core/safetensors.h"

namespace moiety {

struct AdapterFiles {
  std::string config;  // The text of adapter_config.json.
  TensorSet tensors;   // Mapped: they change if the file is overwritten.
};

// A folder as PEFT saves it. Pickled weights are refused.
StatusOr<AdapterFiles> OpenAdapterFolder(const std::string& folder);

Status CheckAdapterName(const std::string& name);

}  // namespace moiety
