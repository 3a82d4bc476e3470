// Expert map files, which store a Placement. Moiety reads and writes vllm-ascend's JSON format, and also reads
// SGLang's.
#pragma once

#include <string>
#include <string_view>

#include "eplb/placement.h"

namespace moiety {

// Refuses a map that does not have `shape` or that leaves out an expert, and names the layer at fault.
StatusOr<Placement> ParseExpertMap(std::string_view text, const PlacementShape& shape);
StatusOr<Placement> ReadExpertMap(const std::string& path, const PlacementShape& shape);

std::string FormatExpertMap(const Placement& placement);

}  // namespace moiety
