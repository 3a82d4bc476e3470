// Opens an adapter's folder, and checks the names that users give to adapters.
#pragma once

#include <string>

#include "core/safetensors.h"

namespace moiety {

struct AdapterFiles {
  std::string config;  // The text of adapter_config.json.
  TensorSet tensors;   // Memory-mapped, so they change if the file is overwritten.
};

// Opens a folder as PEFT saves it. Pickled weights are refused.
StatusOr<AdapterFiles> OpenAdapterFolder(const std::string& folder);

Status CheckAdapterName(const std::string& name);

}  // namespace moiety
