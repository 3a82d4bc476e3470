// Formatting helpers for error messages and log lines.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

namespace moiety {

// Puts text that came from a user in double quotes, with control characters escaped and a long tail cut off.
std::string Quoted(std::string_view text);

// Returns `; did you mean "x"?`, where x is the known name spelled most like `name`, or "" if none is close.
std::string DidYouMean(std::string_view name, const std::vector<std::string>& known);

// Formats a size, as "1.5 GiB".
std::string BytesText(int64_t bytes);

}  // namespace moiety
