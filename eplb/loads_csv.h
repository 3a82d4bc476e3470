// Expert loads as plain CSV: a row for each MoE layer, a column for each expert, and an optional header of names.
#pragma once

#include <string>
#include <string_view>

#include "core/status.h"
#include "eplb/loads.h"

namespace moiety {

// `text` is UTF-8 without a byte order mark. It may have any line ending, and blank lines. Every cell below the header
// must be a load, so a table with titles, row labels or totals is refused, with the line and the cure.
StatusOr<Loads> ParseLoadsCsv(std::string_view text);

// Writes no header, and enough digits for every load to be read back exactly.
std::string FormatLoadsCsv(const Loads& loads);

}  // namespace moiety
