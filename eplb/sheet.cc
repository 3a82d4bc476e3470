#include "eplb/sheet.h"

#include <absl/strings/ascii.h>
#include <absl/strings/numbers.h>
#include <absl/strings/str_replace.h>
#include <absl/strings/str_split.h>

#include <algorithm>
#include <cmath>

#include "core/text.h"

namespace moiety {
namespace {

char OtherMark(char mark) { return mark == '.' ? ',' : '.'; }

// From the last line of numbers, since titles come first and may hold anything.
char FindDelimiter(std::string_view text) {
  if (text.starts_with("sep=") && text.size() > 4) return text[4];
  text = text.substr(0, text.find_last_of("0123456789") + 1);
  std::string unquoted;
  bool quoted = false;
  for (const char c : text.substr(text.find_last_of('\n') + 1)) {
    quoted ^= c == '"';
    if (!quoted) unquoted += c;
  }
  const size_t start = unquoted.find_first_not_of(" \t");
  for (const char delimiter : {'\t', ';', '|', ',', ' '}) {
    if (unquoted.find(delimiter, start) != std::string::npos) return delimiter;
  }
  return ',';
}

// Whether `mark` splits the whole part of `cell` into thousands.
bool GroupsThousands(std::string_view cell, char mark) {
  const std::string whole(cell.substr(0, cell.find_first_not_of(std::string("0123456789") + mark)));
  const std::vector<std::string> groups = absl::StrSplit(whole, mark);
  return groups.size() > 1 && !groups[0].empty() && groups[0].size() <= 3 && groups[0][0] != '0' &&
         std::all_of(groups.begin() + 1, groups.end(), [](const std::string& group) { return group.size() == 3; });
}

}  // namespace

std::string DecodeText(std::string_view bytes) {
  if (bytes.starts_with("\xEF\xBB\xBF")) return std::string(bytes.substr(3));
  const bool little = bytes.starts_with("\xFF\xFE");
  if (!little && !bytes.starts_with("\xFE\xFF")) return std::string(bytes);
  std::string text;
  for (size_t i = 2; i + 1 < bytes.size(); i += 2) {
    const int unit = static_cast<uint8_t>(bytes[i + little]) << 8 | static_cast<uint8_t>(bytes[i + !little]);
    text += unit < 0x80 ? static_cast<char>(unit) : unit == 0xA0 || unit == 0x202F ? ' ' : '?';
  }
  return text;
}

StatusOr<Sheet> SplitSheet(std::string_view raw) {
  if (raw.find('\0') != std::string_view::npos) return Invalid("it is not text; save it as CSV or JSON");
  const std::string text = absl::StrReplaceAll(
      std::string(raw) + "\n", {{"\r\n", "\n"}, {"\r", "\n"}, {"\u00A0", " "}, {"\u202F", " "}, {"\x1A", ""}});
  Sheet sheet{.delimiter = FindDelimiter(text)};
  SheetRow row{.line = 1};
  std::string cell;
  bool quoted = false;
  int line = 1;
  for (const char c : text) {
    line += c == '\n';
    if (c == '"') {
      quoted = !quoted;
    } else if (quoted || (c != sheet.delimiter && c != '\n')) {
      cell += c;
    } else {
      absl::StripAsciiWhitespace(&cell);
      if (!cell.empty() || sheet.delimiter != ' ') row.cells.push_back(cell);
      cell.clear();
      if (c != '\n') continue;
      while (!row.cells.empty() && row.cells.back().empty()) row.cells.pop_back();
      if (!row.cells.empty()) sheet.rows.push_back(std::move(row));
      row = {.line = line};
    }
  }
  if (quoted) return Invalid("line ", row.line, ": a quotation mark is never closed");
  return sheet;
}

std::optional<double> ParseNumber(const std::string& cell, char decimal_mark) {
  std::string plain = cell;
  for (const char mark : {OtherMark(decimal_mark), ' ', '\''}) {
    if (plain.find(mark) == std::string::npos) continue;
    if (!GroupsThousands(plain, mark) || plain.rfind(mark) > plain.find(decimal_mark)) return std::nullopt;
    std::erase(plain, mark);
  }
  std::ranges::replace(plain, ',', '.');
  double value = 0;
  if (!absl::SimpleAtod(plain, &value)) return std::nullopt;
  return value;
}

bool LooksNumeric(const std::string& cell) { return ParseNumber(cell, '.') || ParseNumber(cell, ','); }

StatusOr<char> FindDecimalMark(const Sheet& sheet) {
  Status doubt;
  for (const SheetRow& row : sheet.rows) {
    for (const std::string& cell : row.cells) {
      const std::optional<double> with_point = ParseNumber(cell, '.');
      const std::optional<double> with_comma = ParseNumber(cell, ',');
      if (with_point.has_value() != with_comma.has_value()) return with_point ? '.' : ',';
      if (doubt.ok() && with_point != with_comma && !std::isnan(with_point.value_or(0))) {
        doubt = Invalid("line ", row.line, ": ", Quoted(cell),
                        " could be thousands or decimals; save the numbers without thousands separators");
      }
    }
  }
  // Where the comma is the decimal mark, spreadsheets delimit with something else.
  if (sheet.delimiter == ',' || sheet.delimiter == ' ' || doubt.ok()) return '.';
  return doubt;
}

}  // namespace moiety
