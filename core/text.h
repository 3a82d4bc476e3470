// Small pieces of messages.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

namespace moiety {

// Users' text in double quotes, with control characters escaped and a long tail cut off.
std::string Quoted(std::string_view text);

// `; did you mean "x"?` for the known name nearest to `name`, or "" if none is near.
std::string DidYouMean(std::string_view name, const std::vector<std::string>& known);

// As "1.5 GiB".
std::string BytesText(int64_t bytes);

}  // namespace moiety
