// Tensor names as trainers spell them.
#pragma once

#include <string>
#include <string_view>

namespace moiety {

// The name without what DDP, FSDP, torch.compile, activation checkpointing and PEFT's outer model put into it.
// PEFT's "base_layer" stays, since it tells fused expert adapters apart.
std::string StripWrappers(std::string_view name);

}  // namespace moiety
