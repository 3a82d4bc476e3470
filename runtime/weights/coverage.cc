#include <algorithm>

#include "core/text.h"
#include "runtime/weights/parameter_table.h"

namespace moiety {
namespace {

std::string NamesFor(const Parameter& parameter, int expert) {
  std::string text = Quoted(parameter.NameOf(expert));
  if (!parameter.fused_name.empty()) absl::StrAppend(&text, " (or all experts as ", Quoted(parameter.fused_name), ")");
  return text;
}

}  // namespace

Coverage::Coverage(const ParameterTable& table) : table_(table) {
  for (const Parameter& parameter : table.parameters()) seen_.emplace_back(std::max(parameter.experts, 1), 0);
}

Status Coverage::Add(const std::string& name, const Resolution& resolution) {
  if (!resolution.marker.empty()) {
    needed_markers_.emplace(resolution.marker, name);
    if (ReleasedName(name, table_.renames()) == resolution.marker) markers_.insert(resolution.marker);
  }
  const uint8_t mark = resolution.tied ? kTiedName : kOwnName;
  for (const Piece& piece : resolution.pieces) {
    uint8_t& seen = seen_[piece.parameter][piece.expert];
    if ((seen & mark) != 0) {
      return Invalid("tensor ", Quoted(name),
                     " is a duplicate: ", table_.parameters()[piece.parameter].NameOf(piece.expert),
                     " was given already");
    }
    seen |= mark;
    has_draft_head_ |= table_.InDraftHead(piece.parameter);
  }
  return OkStatus();
}

Status Coverage::RequireCompanions() const {
  for (size_t index = 0; index < seen_.size(); ++index) {
    const Parameter& parameter = table_.parameters()[index];
    for (int expert = 0; parameter.partner >= 0 && expert < std::ssize(seen_[index]); ++expert) {
      if (seen_[index][expert] == 0 || seen_[parameter.partner][expert] != 0) continue;
      return Invalid(
          "missing tensor ", NamesFor(table_.parameters()[parameter.partner], expert), ": ",
          parameter.role == Role::kCodes ? "a packed weight needs its scales" : "scales need their packed weight");
    }
  }
  for (const auto& [marker, name] : needed_markers_) {
    if (markers_.contains(marker)) continue;
    return Invalid("unknown tensor ", Quoted(name), ": the model's config has no place for it, and without ",
                   Quoted(marker), " no rule skips it");
  }
  return OkStatus();
}

Status Coverage::RequireAll() const {
  RETURN_IF_ERROR(RequireCompanions());
  std::string first;
  int64_t missing = 0;
  for (int index = 0; index < std::ssize(seen_); ++index) {
    if (table_.InDraftHead(index) && !has_draft_head_) break;
    for (size_t expert = 0; expert < seen_[index].size(); ++expert) {
      if (seen_[index][expert] != 0 || missing++ > 0) continue;
      first = NamesFor(table_.parameters()[index], static_cast<int>(expert));
    }
  }
  if (missing == 0) return OkStatus();
  return Invalid("missing tensor ", first, missing > 1 ? absl::StrCat(", and ", missing - 1, " more") : "");
}

}  // namespace moiety
