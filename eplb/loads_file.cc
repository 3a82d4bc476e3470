#include "eplb/loads_file.h"

#include <absl/strings/ascii.h>
#include <absl/strings/str_format.h>

#include <algorithm>
#include <tuple>

#include "core/files.h"
#include "core/json.h"
#include "core/text.h"
#include "eplb/sheet.h"

namespace moiety {
namespace {

constexpr double kLargestLoad = 1e30;
// Fewer numbers in a row than this may count up by chance.
constexpr size_t kShortestNumbering = 4;

bool IsLoad(double value) { return value >= 0 && value <= kLargestLoad; }

bool IsText(const std::string& cell) {
  const bool formula_error = cell.starts_with('#') && (cell.ends_with('!') || cell.ends_with('?') || cell == "#N/A");
  return !cell.empty() && !formula_error && !LooksNumeric(cell);
}

bool IsTotal(const std::string& cell) {
  const std::string word = absl::AsciiStrToLower(cell);
  return word == "sum" || word == "grand total" || word.starts_with("total");
}

bool CountsUp(std::span<const std::string> cells, int first) {
  for (const std::string& cell : cells) {
    if (cell != absl::StrCat(first++)) return false;
  }
  return !cells.empty();
}

bool IsNumbering(std::span<const std::string> cells) { return CountsUp(cells, 0) || CountsUp(cells, 1); }

// With no label to say so.
bool IsSurelyNumbering(std::span<const std::string> cells) {
  return cells.size() >= (CountsUp(cells, 0) ? 1 : 2) * kShortestNumbering && IsNumbering(cells);
}

bool NamesLayers(const std::string& heading) {
  return absl::AsciiStrToLower(heading).find("layer") != std::string::npos;
}

// Titles and headers: mostly words, or a label followed by the experts' numbers.
bool IsHeading(const SheetRow& row) {
  const auto words = std::ranges::count_if(row.cells, IsText);
  const auto numbers = std::ranges::count_if(row.cells, LooksNumeric);
  const bool labelled = !LooksNumeric(row.cells[0]);
  return words > numbers || (labelled && numbers > 1 && IsNumbering(std::span(row.cells).subspan(1)));
}

void DropEmptyFirstColumns(std::vector<SheetRow>& rows) {
  while (!rows.empty() && std::ranges::all_of(rows, [](const SheetRow& row) { return row.cells[0].empty(); })) {
    for (SheetRow& row : rows) row.cells.erase(row.cells.begin());
  }
}

// Removes the rows above the loads, and returns the first of them that is at least as wide as they are.
std::vector<std::string> TakeHeader(std::vector<SheetRow>& rows, std::vector<std::string>& notes) {
  auto first = std::ranges::find_if_not(rows, IsHeading);
  if (rows.end() - first > 1 && IsSurelyNumbering(first->cells)) {
    notes.push_back(absl::StrCat("line ", first++->line, " numbers the experts, and is taken for a header"));
  }
  std::vector<std::string> header;
  for (auto row = rows.begin(); row != first && first != rows.end() && header.empty(); ++row) {
    if (row->cells.size() >= first->cells.size()) header = row->cells;
  }
  rows.erase(rows.begin(), first);
  return header;
}

// Columns go by position, so a header that says otherwise is refused.
Status CheckHeader(const std::vector<std::string>& header, const SheetRow& first) {
  if (header.size() > first.cells.size()) {
    return Invalid("line ", first.line, " has no value under ", Quoted(header[first.cells.size()]));
  }
  const auto split = [](const std::string& name) {  // "expert 12" is ("expert ", 2, "12").
    const size_t at = name.find_last_not_of("0123456789") + 1;
    return std::tuple(name.substr(0, at), name.size() - at, name.substr(at));
  };
  for (size_t column = 1; column < header.size(); ++column) {
    const auto before = split(header[column - 1]);
    const auto here = split(header[column]);
    if ((std::get<0>(before) == std::get<0>(here) && here < before) ||
        absl::AsciiStrToLower(header[column]) == "layer") {
      return Invalid("the header has ", Quoted(header[column]), " after ", Quoted(header[column - 1]),
                     "; put the layer's name first, if any, then the experts in order");
    }
  }
  return OkStatus();
}

bool FirstColumnNamesLayers(const std::vector<SheetRow>& rows, const std::vector<std::string>& header) {
  std::vector<std::string> column;
  column.reserve(rows.size());
  for (const SheetRow& row : rows) column.push_back(row.cells[0]);
  if (std::ranges::all_of(column, IsText)) return column.size() > 1 || !header.empty() || NamesLayers(column[0]);
  if (header.empty()) return IsSurelyNumbering(column);
  const auto numbered = [](const std::string& name) { return name.find_first_of("0123456789") != std::string::npos; };
  return header[0].empty() || NamesLayers(header[0]) || (!numbered(header[0]) && numbered(header[1]));
}

// Leaves only the loads in `rows`, and returns how many columns came before them.
StatusOr<int> TrimToLoads(std::vector<SheetRow>& rows, std::vector<std::string>& notes) {
  DropEmptyFirstColumns(rows);
  const std::vector<std::string> header = TakeHeader(rows, notes);
  std::erase_if(rows, [&](const SheetRow& row) { return row.cells == header && IsHeading(row); });
  if (!rows.empty() && IsTotal(rows.back().cells[0])) {
    notes.push_back(absl::StrCat("line ", rows.back().line, " holds totals, and is left out"));
    rows.pop_back();
  }
  if (rows.empty()) return Invalid("it has no row of numbers; it needs one per MoE layer, with a column per expert");
  for (const SheetRow& row : rows) {
    if (row.cells.size() == rows[0].cells.size()) continue;
    return Invalid("line ", row.line, " has ", row.cells.size(), " columns, but line ", rows[0].line, " has ",
                   rows[0].cells.size(), "; every layer needs a load for every expert");
  }
  RETURN_IF_ERROR(CheckHeader(header, rows[0]));
  const bool labels = rows[0].cells.size() > 1 && FirstColumnNamesLayers(rows, header);
  const bool totals = header.size() > 2 && IsTotal(header.back());
  if (labels) notes.emplace_back("the first column names the layers, and is left out");
  if (totals) notes.emplace_back("the last column holds totals, and is left out");
  for (SheetRow& row : rows) {
    if (totals) row.cells.pop_back();
    if (labels) row.cells.erase(row.cells.begin());
  }
  return labels ? 1 : 0;
}

StatusOr<LoadsFile> ParseCsv(std::string_view text) {
  ASSIGN_OR_RETURN(Sheet sheet, SplitSheet(text));
  LoadsFile file;
  ASSIGN_OR_RETURN(const int skipped_columns, TrimToLoads(sheet.rows, file.notes));
  ASSIGN_OR_RETURN(const char decimal_mark, FindDecimalMark(sheet));
  for (const SheetRow& row : sheet.rows) {
    std::vector<double>& layer = file.loads.emplace_back();
    for (const std::string& cell : row.cells) {
      const double load = ParseNumber(cell, decimal_mark).value_or(-1);
      if (!IsLoad(load)) {
        return Invalid("line ", row.line, ", column ", layer.size() + skipped_columns + 1, ": ", Quoted(cell),
                       " is not a load, which is a number from 0 to ", kLargestLoad);
      }
      layer.push_back(load);
    }
  }
  file.moe_layers.assign(file.loads.size(), true);
  return file;
}

Status AddJsonCounts(const Json& layers, Loads& loads) {
  if (!layers.is_array() || layers.size() != loads.size())
    return Invalid("a step does not list ", loads.size(), " layers");
  for (size_t layer = 0; layer < loads.size(); ++layer) {
    const Json& counts = layers[layer];
    if (layer == 0 && loads[0].empty()) loads[0].resize(counts.size());
    if (!counts.is_array() || counts.empty() || counts.size() != loads[0].size()) {
      return Invalid("layer ", layer, " is not a list with a count for each expert, as long as the others");
    }
    loads[layer].resize(counts.size());
    for (size_t expert = 0; expert < counts.size(); ++expert) {
      const Json& count = counts[expert];
      if (!count.is_number() || !IsLoad(count.get<double>())) {
        return Invalid("layer ", layer, ", expert ", expert, ": ", Quoted(count.dump()), " is not a count");
      }
      loads[layer][expert] += count.get<double>();
    }
  }
  return OkStatus();
}

// `logical_count` is [layers, experts], or [steps, layers, experts].
StatusOr<LoadsFile> ParseSglang(std::string_view text) {
  ASSIGN_OR_RETURN(const Json json, ParseJson(text));
  const auto counts = json.find("logical_count");
  const auto is_filled_list = [](const Json& value) { return value.is_array() && !value.empty(); };
  if (counts == json.end() || !is_filled_list(*counts) || !is_filled_list(counts->front())) {
    return Invalid("loads in JSON need \"logical_count\", a list of layers, each a list of counts");
  }
  const bool by_step = counts->front().front().is_array();
  Loads all(by_step ? counts->front().size() : counts->size());
  for (size_t step = 0; step < (by_step ? counts->size() : 1); ++step) {
    RETURN_IF_ERROR(AddJsonCounts(by_step ? (*counts)[step] : *counts, all));
  }
  const auto has_load = [](const std::vector<double>& layer) { return std::ranges::max(layer) > 0; };
  const bool any_load = std::ranges::any_of(all, has_load);
  LoadsFile file;
  for (std::vector<double>& layer : all) {
    file.moe_layers.push_back(!any_load || has_load(layer));
    if (file.moe_layers.back()) file.loads.push_back(std::move(layer));
  }
  if (const size_t dense = all.size() - file.loads.size(); dense > 0) {
    file.notes.push_back(absl::StrCat(dense, " of its layers have no load, and are taken for dense ones"));
  }
  return file;
}

}  // namespace

StatusOr<LoadsFile> ParseLoads(std::string_view bytes) {
  if (bytes.starts_with("PK\x03\x04")) {
    return Invalid("it is a workbook or a PyTorch file; save it as CSV, or as JSON with \"logical_count\"");
  }
  const std::string text = DecodeText(bytes);
  const size_t start = text.find_first_not_of(" \t\r\n");
  const bool json = start != std::string::npos && (text[start] == '{' || text[start] == '[');
  return json ? ParseSglang(text) : ParseCsv(text);
}

StatusOr<LoadsFile> ReadLoads(const std::string& path) {
  ASSIGN_OR_RETURN(const std::string bytes, ReadFile(path));
  StatusOr<LoadsFile> file = ParseLoads(bytes);
  if (!file.ok()) return WithContext(file.status(), absl::StrCat("loads ", Quoted(path)));
  return file;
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
