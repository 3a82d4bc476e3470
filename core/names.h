// Tensor names as trainers spell them.
#pragma once

#include <string>
#include <string_view>
#include <utility>
#include <vector>

namespace moiety {

// The name without what DDP, FSDP, torch.compile, activation checkpointing and PEFT's outer model put into it.
// PEFT's "base_layer" stays, since it tells fused expert adapters apart.
std::string StripWrappers(std::string_view name);

// Rules that turn other spellings into the released one. In order, each replaces the first run of whole dot-separated
// segments that equals its first half by its second, which may be empty.
using Renames = std::vector<std::pair<std::string, std::string>>;

std::string Renamed(std::string name, const Renames& renames);
// `name`, then the other names that the rules turn into it.
std::vector<std::string> SpellingsOf(const std::string& name, const Renames& renames);

// A base tensor's name without wrappers and "base_layer", renamed.
std::string ReleasedName(std::string_view name, const Renames& renames);

// Replaces the number in ".experts.12." with "{e}" and returns it; -1 if there is none.
int TakeExpert(std::string& name);

}  // namespace moiety
