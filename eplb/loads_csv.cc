#include "eplb/loads_csv.h"

#include <absl/strings/ascii.h>
#include <absl/strings/numbers.h>
#include <absl/strings/str_format.h>
#include <absl/strings/str_replace.h>
#include <absl/strings/str_split.h>

#include <algorithm>
#include <numeric>
#include <optional>
#include <vector>

#include "core/text.h"

namespace moiety {
namespace {

struct Row {
  int line = 0;                    // From 1.
  std::vector<std::string> cells;  // Without the spaces and double quotes around them.
};

// Leaves out blank lines.
std::vector<Row> SplitRows(std::string_view text) {
  const std::vector<std::string> lines =
      absl::StrSplit(absl::StrReplaceAll(std::string(text), {{"\r\n", "\n"}, {"\r", "\n"}}), '\n');
  std::vector<Row> rows;
  for (int index = 0; index < std::ssize(lines); ++index) {
    if (absl::StripAsciiWhitespace(lines[index]).empty()) continue;
    rows.push_back({index + 1, absl::StrSplit(lines[index], ',')});
    for (std::string& cell : rows.back().cells) {
      absl::StripAsciiWhitespace(&cell);
      if (cell.size() >= 2 && cell.front() == '"' && cell.back() == '"') cell = cell.substr(1, cell.size() - 2);
    }
  }
  return rows;
}

std::optional<double> ParseNumber(const std::string& cell) {
  double value = 0;
  return absl::SimpleAtod(cell, &value) ? std::optional(value) : std::nullopt;
}

bool IsHeader(const Row& row) {
  return std::ranges::all_of(row.cells, [](const std::string& cell) {
    return !cell.empty() && !absl::ascii_isdigit(cell.front()) && !ParseNumber(cell);
  });
}

// Experts go by the position of their column, so this refuses a header which shows that some column is not an expert,
// or is out of order.
Status CheckHeader(const Row& header) {
  const auto name_after = [](const std::string& name) {  // "e10" after "e9", and "" after a name with no number.
    const size_t digits = name.find_last_not_of("0123456789") + 1;
    int number = 0;
    if (!absl::SimpleAtoi(name.substr(digits), &number)) return std::string();
    return absl::StrFormat("%s%0*d", name.substr(0, digits), static_cast<int>(name.size() - digits),
                           int64_t{number} + 1);
  };
  for (size_t column = 0; column < header.cells.size(); ++column) {
    const std::string& name = header.cells[column];
    const std::string word = absl::AsciiStrToLower(name);
    const std::string context = absl::StrCat("line ", header.line, ": the header has ", Quoted(name));
    if (word.find("layer") != std::string::npos || word.find("total") != std::string::npos || word == "sum") {
      return Invalid(context, ", but every column must be an expert and every row a layer; delete any other column");
    }
    if (column == 0) continue;
    const std::string& before = header.cells[column - 1];
    const bool numbered = absl::ascii_isdigit(before.back()) || absl::ascii_isdigit(name.back());
    if (numbered ? name != name_after(before) : name == before) {
      return Invalid(context, " after ", Quoted(before),
                     "; keep only the experts' columns, in order, with names such as e0,e1,e2");
    }
  }
  return OkStatus();
}

StatusOr<std::vector<double>> ParseLayer(const Row& row) {
  if (const auto empty = std::ranges::find(row.cells, ""); empty != row.cells.end()) {
    return Invalid("line ", row.line, ", column ", empty - row.cells.begin() + 1,
                   " is empty; write 0 for an expert with no load, and delete trailing commas, rows of empty cells, ",
                   "titles and row labels");
  }
  std::vector<double> layer;
  for (const std::string& cell : row.cells) {
    const double load = ParseNumber(cell).value_or(-1);
    if (!IsLoad(load)) {
      return Invalid("line ", row.line, ", column ", layer.size() + 1, ": ", Quoted(cell),
                     " is not a load; write numbers from 0 to ", kLargestLoad,
                     " such as 1200 or 3.5, with commas between them, and no titles, row labels or totals");
    }
    layer.push_back(load);
  }
  return layer;
}

// Whether `values` count up by one for too long to be loads that do so by chance.
bool IsNumbering(const std::vector<double>& values) {
  const auto gap = std::ranges::adjacent_find(values, [](double a, double b) { return b != a + 1; });
  return gap == values.end() && values.size() >= (values.front() == 0 ? 4 : 8);
}

// A data frame saved with its default labels has numbers for a header, and may have row numbers. Both parse as loads.
Status CheckNoNumbering(const Loads& loads, int first_line, bool has_header) {
  // The engine counts every token in every layer, so in its own files the rows have equal sums. Labels would break
  // that.
  const auto sum = [](const std::vector<double>& layer) { return std::accumulate(layer.begin(), layer.end(), 0.0); };
  if (std::ranges::all_of(loads, [&](const auto& layer) { return sum(layer) == sum(loads.front()); }))
    return OkStatus();
  if (!has_header && IsNumbering(loads.front())) {
    return Invalid("line ", first_line, " counts up by one, so it may be a header or a layer's loads; delete it if it ",
                   "is a header (pandas: header=False), or else put a header such as e0,e1,e2 above it");
  }
  std::vector<double> first_column;
  for (const std::vector<double>& layer : loads) first_column.push_back(layer.front());
  if (!IsNumbering(first_column)) return OkStatus();
  return Invalid("column 1 counts up by one, so it may number the layers; delete it if it does (pandas: index=False), ",
                 "or else give the loads as JSON");
}

}  // namespace

StatusOr<Loads> ParseLoadsCsv(std::string_view text) {
  const std::vector<Row> rows = SplitRows(text);
  const size_t header_rows = !rows.empty() && IsHeader(rows.front()) ? 1 : 0;
  if (rows.size() == header_rows) {
    return Invalid("it has no row of numbers; it needs one for each MoE layer, with a column for each expert");
  }
  Loads loads;
  for (size_t index = header_rows; index < rows.size(); ++index) {
    const Row& row = rows[index];
    ASSIGN_OR_RETURN(loads.emplace_back(), ParseLayer(row));
    if (row.cells.size() == rows.front().cells.size()) continue;
    return Invalid("line ", row.line, " has ", row.cells.size(), " columns, but line ", rows.front().line, " has ",
                   rows.front().cells.size(), "; give every line one column for each expert, and delete any title");
  }
  if (header_rows > 0) RETURN_IF_ERROR(CheckHeader(rows.front()));
  RETURN_IF_ERROR(CheckNoNumbering(loads, rows.front().line, header_rows > 0));
  return loads;
}

std::string FormatLoadsCsv(const Loads& loads) {
  std::string text;
  for (const std::vector<double>& layer : loads) {
    for (size_t expert = 0; expert < layer.size(); ++expert) {
      absl::StrAppendFormat(&text, "%.17g%c", layer[expert], expert + 1 < layer.size() ? ',' : '\n');
    }
  }
  return text;
}

}  // namespace moiety
