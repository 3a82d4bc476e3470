// Loads files: CSV with a row per MoE layer and a column per expert, or SGLang's JSON with `logical_count`.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "core/status.h"
#include "eplb/loads.h"

namespace moiety {

struct LoadsFile {
  Loads loads;                     // At least one layer and one expert; finite, none negative.
  std::vector<bool> moe_layers;    // For each layer of the file. SGLang lists dense layers too, with no load.
  std::vector<std::string> notes;  // Numbers that were not taken for loads, for the user to see.
};

StatusOr<LoadsFile> ParseLoads(std::string_view bytes);
StatusOr<LoadsFile> ReadLoads(const std::string& path);

std::string FormatLoadsCsv(const Loads& loads);

}  // namespace moiety
