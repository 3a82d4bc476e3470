// Reads a loads file, the input of `moiety plan`: UTF-8 text that is either plain CSV (see loads_csv.h) or SGLang's
// JSON with the key "logical_count".
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "core/status.h"
#include "eplb/loads.h"

namespace moiety {

struct LoadsFile {
  Loads loads;  // At least one layer and one expert, and every value passes IsLoad.
  // For each layer in the file, whether it is in `loads`. SGLang also lists dense layers, with all counts zero.
  std::vector<bool> moe_layers;
};

StatusOr<LoadsFile> ParseLoads(std::string_view bytes);
StatusOr<LoadsFile> ReadLoads(const std::string& path);

}  // namespace moiety
