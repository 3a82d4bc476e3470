#include "lora/model_targets.h"

#include <absl/strings/str_replace.h>

#include <algorithm>
#include <array>
#include <charconv>

#include "core/text.h"

namespace moiety {
namespace {

constexpr std::string_view kExpertMark = "{e}";

// The two namings of an expert's projections. Trainers use either for any family.
constexpr std::array<std::array<const char*, 2>, 3> kLeaves = {
    {{"gate_proj", "w1"}, {"up_proj", "w3"}, {"down_proj", "w2"}}};

// The path without the prefixes that outer models add.
std::string_view Bare(std::string_view path) {
  while (path.starts_with("model.") || path.starts_with("language_model.") || path.starts_with("base_model.")) {
    path.remove_prefix(path.find('.') + 1);
  }
  return path;
}

}  // namespace

ModelTargets::ModelTargets(const std::deque<LoraTarget>& targets, bool tied,
                           const std::vector<UnadaptedPart>& unadapted)
    : targets_(targets), tied_(tied) {
  for (const UnadaptedPart& part : unadapted) unadapted_.push_back({std::string(Bare(part.prefix)), part.description});
  for (int index = 0; index < size(); ++index) {
    const LoraTarget& target = targets_[index];
    const Site::Kind whole = target.base.routed() ? Site::Kind::kShared : Site::Kind::kDense;
    for (const std::string& module : target.fused_modules) {
      sites_.emplace(Bare(module), Site{.kind = whole, .target = index, .all_parts = true});
    }
    if (target.base.routed()) {
      AddExperts(index);
      continue;
    }
    for (int part = 0; part < std::ssize(target.base.parts); ++part) {
      for (const std::string& module : target.base.parts[part].modules) {
        const Site site = {.target = index, .part = part};
        sites_.emplace(Bare(module), site);
        sites_.emplace(Bare(absl::StrReplaceAll(module, {{".self_attn.", ".attn."}})), site);  // Tinker's, in gpt-oss.
      }
    }
    if (target.base.axis == ShardAxis::kEmbedding) embedding_ = index;
    if (target.base.axis == ShardAxis::kOutputs && target.replaceable) head_ = index;
  }
  if (head_ >= 0) sites_.emplace("unembed_tokens", Site{.target = head_});  // Tinker's name.
}

void ModelTargets::AddExperts(int index) {
  const LoraTarget& target = targets_[index];
  const bool gate_up = target.base.parts.size() == 2;
  const bool inward = target.base.precedes_activation();
  for (int part = 0; part < std::ssize(target.base.parts); ++part) {
    for (const std::string& module : target.base.parts[part].modules) {
      const std::string container(Bare(std::string_view(module).substr(0, module.find(kExpertMark) - 1)));
      const Site one = {Site::Kind::kOneExpert, index, part};
      sites_.emplace(Bare(module), one);
      for (const char* leaf : kLeaves[gate_up ? part : inward ? 1 : 2]) {
        sites_.emplace(absl::StrCat(container, ".{e}.", leaf), one);
        sites_.emplace(absl::StrCat(container, ".", leaf), Site{Site::Kind::kAllExperts, index, part});
      }
      if (gate_up) {
        sites_.emplace(container + ".{e}.gate_up_proj", Site{.kind = one.kind, .target = index, .all_parts = true});
      }
      Site& both = sites_.try_emplace(container, Site{Site::Kind::kContainer}).first->second;
      (inward ? both.target : both.down) = index;
    }
    for (const std::string& shared : target.base.parts[part].shared_modules) {
      sites_.emplace(Bare(shared), Site{Site::Kind::kShared, index, part});
    }
  }
  for (std::string_view parameter : target.base.fused_parameters) {
    if (parameter.ends_with(".weight")) parameter = parameter.substr(0, parameter.rfind('.'));
    sites_.emplace(Bare(parameter), Site{gate_up ? Site::Kind::kFused : Site::Kind::kAllExperts, index});
  }
}

std::optional<Site> ModelTargets::Find(std::string_view path) const {
  path = Bare(path);
  if (const auto found = sites_.find(path); found != sites_.end()) {
    return found->second.kind == Site::Kind::kOneExpert ? std::nullopt : std::optional(found->second);
  }
  const size_t leaf = path.rfind('.');
  if (leaf == std::string_view::npos || leaf == 0) return std::nullopt;
  const size_t number = path.rfind('.', leaf - 1) + 1;
  int expert = 0;
  const auto [end, error] = std::from_chars(path.data() + number, path.data() + leaf, expert);
  if (error != std::errc() || end != path.data() + leaf || expert < 0) return std::nullopt;
  const auto found = sites_.find(std::string(path).replace(number, leaf - number, kExpertMark));
  if (found == sites_.end()) return std::nullopt;
  Site site = found->second;
  site.expert = expert;
  return site;
}

std::string ModelTargets::Suggest(std::string_view path) const {
  std::vector<std::string> known;
  known.reserve(sites_.size());
  for (const auto& [name, site] : sites_) known.push_back(ExpertPath(name, 0));
  std::ranges::sort(known);
  return DidYouMean(Bare(path), known);
}

const UnadaptedPart* ModelTargets::FindUnadapted(std::string_view path) const {
  for (const UnadaptedPart& part : unadapted_) {
    if (Bare(path).starts_with(part.prefix)) return &part;
  }
  return nullptr;
}

std::optional<int> ModelTargets::TiedTo(int target) const {
  if (!tied_ || !IsVocabulary(target)) return std::nullopt;
  return target == head_ ? embedding_ : head_;
}

std::string ExpertPath(std::string module, int expert) {
  const size_t at = module.find(kExpertMark);
  if (at != std::string::npos) module.replace(at, kExpertMark.size(), std::to_string(expert));
  return module;
}

}  // namespace moiety
