#include "core/names.h"

#include <absl/strings/str_join.h>
#include <absl/strings/str_split.h>

#include <vector>

namespace moiety {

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

}  // namespace moiety
