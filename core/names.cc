#include "core/names.h"

#include <absl/strings/str_join.h>
#include <absl/strings/str_replace.h>
#include <absl/strings/str_split.h>

#include <algorithm>
#include <charconv>

namespace moiety {
namespace {

// Applies one rule of Renames. An empty `from` puts `to` in front of the name.
std::string ReplaceSegments(std::string name, const std::string& from, const std::string& to) {
  if (from.empty()) return to + "." + name;
  for (size_t at = name.find(from); at != std::string::npos; at = name.find(from, at + 1)) {
    const size_t end = at + from.size();
    if ((at > 0 && name[at - 1] != '.') || (end < name.size() && name[end] != '.')) continue;
    return name.replace(at, from.size() + (to.empty() ? 1 : 0), to);
  }
  return name;
}

}  // namespace

std::string StripWrappers(std::string_view name) {
  std::vector<absl::string_view> parts = absl::StrSplit(absl::string_view(name.data(), name.size()), '.');
  std::erase_if(parts, [](absl::string_view part) {
    return part == "_orig_mod" || part == "_fsdp_wrapped_module" || part == "_checkpoint_wrapped_module";
  });
  auto first = parts.begin();
  while (parts.end() - first > 2) {
    if (first[0] == "module") {
      first += 1;
    } else if (first[0] == "base_model" && first[1] == "model") {
      first += 2;
    } else {
      break;
    }
  }
  return absl::StrJoin(first, parts.end(), ".");
}

std::string Renamed(std::string name, const Renames& renames) {
  for (const auto& [from, to] : renames) name = ReplaceSegments(std::move(name), from, to);
  return name;
}

std::vector<std::string> SpellingsOf(const std::string& name, const Renames& renames) {
  std::vector<std::string> names = {name};
  for (auto rule = renames.rbegin(); rule != renames.rend(); ++rule) {
    for (size_t i = 0, count = names.size(); i < count; ++i) {
      std::string before = ReplaceSegments(names[i], rule->second, rule->first);
      if (std::ranges::count(names, before) == 0) names.push_back(std::move(before));
    }
  }
  const std::string released = Renamed(name, renames);
  std::erase_if(names, [&](const std::string& other) { return Renamed(other, renames) != released; });
  return names;
}

std::string ReleasedName(std::string_view name, const Renames& renames) {
  std::string plain = StripWrappers(name);
  while (absl::StrReplaceAll({{".base_layer.", "."}}, &plain) > 0) {
  }
  return Renamed(std::move(plain), renames);
}

int TakeExpert(std::string& name) {
  constexpr std::string_view kMarker = ".experts.";
  const size_t marker = name.find(kMarker);
  if (marker == std::string::npos) return -1;
  const char* digits = name.data() + marker + kMarker.size();
  int expert = -1;
  const auto [end, error] = std::from_chars(digits, name.data() + name.size(), expert);
  if (error != std::errc() || expert < 0 || *end != '.') return -1;
  name.replace(digits - name.data(), end - digits, "{e}");
  return expert;
}

}  // namespace moiety
