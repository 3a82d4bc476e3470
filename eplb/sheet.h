// Tables of numbers as spreadsheets save them.
#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "core/status.h"

namespace moiety {

struct SheetRow {
  int line = 0;                    // From 1.
  std::vector<std::string> cells;  // Unquoted and trimmed; the last one is not empty.
};

struct Sheet {
  char delimiter = ',';
  std::vector<SheetRow> rows;  // None is empty.
};

// UTF-8 without a byte order mark. Of UTF-16 it keeps the ASCII, and turns the rest into spaces or question marks.
std::string DecodeText(std::string_view bytes);

// Finds the delimiter: a tab, semicolon, bar, comma or space. Takes any line ending.
StatusOr<Sheet> SplitSheet(std::string_view text);

// Whether it is digits with some convention of separators.
bool LooksNumeric(const std::string& cell);

// The decimal mark that the cells use. Refuses a sheet in which "1.234" could mean either.
StatusOr<char> FindDecimalMark(const Sheet& sheet);

std::optional<double> ParseNumber(const std::string& cell, char decimal_mark);

}  // namespace moiety
