// The check that a user's text file is UTF-8, the only encoding that Moiety reads.
#pragma once

#include <string_view>

#include "core/status.h"

namespace moiety {

// Returns `bytes` (a whole file or one line) without a leading byte order mark. Invalid UTF-8 is an error that says how
// to convert the file. So is a NUL byte, which is how UTF-16 and UTF-32 without a byte order mark show themselves.
StatusOr<std::string_view> Utf8Text(std::string_view bytes);

}  // namespace moiety
