// Turns the names that trainers give to tensors into the names in a model's released checkpoint.
#pragma once

#include <string>
#include <string_view>
#include <utility>
#include <vector>

namespace moiety {

// Returns `name` without the segments that DDP, FSDP, torch.compile, activation checkpointing and PEFT's outer model
// add. PEFT's "base_layer" is kept, because it tells apart two adapters on one module of fused experts.
std::string StripWrappers(std::string_view name);

// Pairs (from, to) that turn other spellings of a name into the released checkpoint's. They apply in order. Each
// replaces the first run of whole dot-separated segments that equals `from` with `to`, which may be empty.
using Renames = std::vector<std::pair<std::string, std::string>>;

std::string Renamed(std::string name, const Renames& renames);
// The reverse of Renamed: returns `name`, followed by the other names that the rules turn into it.
std::vector<std::string> SpellingsOf(const std::string& name, const Renames& renames);

// The released checkpoint's name for a tensor of the base weights: wrappers and "base_layer" are removed, and the rules
// applied.
std::string ReleasedName(std::string_view name, const Renames& renames);

// Replaces the expert's number in a name such as "mlp.experts.12.up_proj" with "{e}", and returns the number. Returns
// -1 if the name has none.
int TakeExpert(std::string& name);

}  // namespace moiety
