// Expert map files: vllm-ascend's JSON, read and written, and SGLang's, read.
#pragma once

#include <string>
#include <string_view>

#include "eplb/placement.h"

namespace moiety {

// Refuses a map that has another shape or loses an expert, naming the layer.
StatusOr<Placement> ParseExpertMap(std::string_view text, const PlacementShape& shape);
StatusOr<Placement> ReadExpertMap(const std::string& path, const PlacementShape& shape);

std::string FormatExpertMap(const Placement& placement);

}  // namespace moiety
