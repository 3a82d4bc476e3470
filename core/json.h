// Parsing JSON that comes from users, with limits that the JSON library lacks and errors that name the cause.
#pragma once

#include <nlohmann/json.hpp>
#include <string>
#include <string_view>

#include "core/status.h"

namespace moiety {

using Json = nlohmann::json;

// Refuses text that is not UTF-8, nesting deeper than 64 levels, and an object that repeats a key. A byte order mark is
// skipped.
StatusOr<Json> ParseJson(std::string_view text);

StatusOr<Json> ReadJsonFile(const std::string& path);

}  // namespace moiety
