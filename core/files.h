// Reading and writing a whole file at once.
#pragma once

#include <string>
#include <string_view>

#include "core/status.h"

namespace moiety {

StatusOr<std::string> ReadFile(const std::string& path);

// Writes a temporary file in the same folder and renames it to `path`, so a reader sees either the old contents or all
// of the new.
Status WriteFileAtomically(const std::string& path, std::string_view contents);

}  // namespace moiety
