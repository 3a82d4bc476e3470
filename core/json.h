// JSON input with errors that name the cause.
#pragma once

#include <nlohmann/json.hpp>
#include <string>
#include <string_view>

#include "core/status.h"

namespace moiety {

using Json = nlohmann::json;

// Refuses nesting deeper than 64 levels and repeated keys. A UTF-8 byte order mark is skipped.
StatusOr<Json> ParseJson(std::string_view text);

StatusOr<Json> ReadJsonFile(const std::string& path);

}  // namespace moiety
