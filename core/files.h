// Whole-file input and output.
#pragma once

#include <string>
#include <string_view>

#include "core/status.h"

namespace moiety {

StatusOr<std::string> ReadFile(const std::string& path);

// Writes beside `path` and renames, so a reader sees the old contents or all of the new.
Status WriteFileAtomically(const std::string& path, std::string_view contents);

}  // namespace moiety
