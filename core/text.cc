#include "core/text.h"

#include <absl/strings/escaping.h>
#include <absl/strings/str_cat.h>
#include <absl/strings/str_format.h>

#include <algorithm>
#include <numeric>

namespace moiety {
namespace {

constexpr size_t kLongestQuote = 300;

size_t EditDistance(std::string_view a, std::string_view b) {
  std::vector<size_t> row(b.size() + 1);
  std::iota(row.begin(), row.end(), 0);
  for (size_t i = 0; i < a.size(); ++i) {
    size_t diagonal = row[0]++;
    for (size_t j = 0; j < b.size(); ++j) {
      const size_t best = std::min({row[j] + 1, row[j + 1] + 1, diagonal + (a[i] == b[j] ? 0 : 1)});
      diagonal = row[j + 1];
      row[j + 1] = best;
    }
  }
  return row.back();
}

}  // namespace

std::string Quoted(std::string_view text) {
  size_t shown = std::min(text.size(), kLongestQuote);
  // Never cut inside a UTF-8 character.
  while (shown > 0 && shown < text.size() && (text[shown] & 0xc0) == 0x80) --shown;
  return absl::StrCat("\"", absl::Utf8SafeCEscape({text.data(), shown}), shown < text.size() ? "...\"" : "\"");
}

std::string DidYouMean(std::string_view name, const std::vector<std::string>& known) {
  if (name.size() > kLongestQuote) return "";
  const std::string* nearest = nullptr;
  size_t limit = std::clamp<size_t>(name.size() / 3, 2, 8) + 1;
  for (const std::string& candidate : known) {
    if (const size_t distance = EditDistance(name, candidate); distance < limit) {
      limit = distance;
      nearest = &candidate;
    }
  }
  return nearest == nullptr ? "" : absl::StrCat("; did you mean ", Quoted(*nearest), "?");
}

std::string BytesText(int64_t bytes) {
  if (bytes < 1024) return absl::StrCat(bytes, " B");
  auto value = static_cast<double>(bytes) / 1024;
  const char* unit = "KMGTP";
  for (; value >= 1024 && unit[1] != '\0'; ++unit) value /= 1024;
  return absl::StrFormat("%.1f %ciB", value, *unit);
}

}  // namespace moiety
