// Hashes of what a checkpoint or an adapter holds. They do not depend on the folder's path, on how the tensors are
// spread over files, or on the ranks. Results files store them, so a change here makes --resume refuse older outputs.
#pragma once

#include <cstdint>
#include <string>

#include "core/status.h"
#include "parallel/world.h"

namespace moiety {

// Covers every tensor's name, type and shape, and enough of its bytes to tell checkpoints apart at any size: the whole
// of a tensor of up to 1 MiB, the whole of one with a dimension of `vocab_size` (training may change just a few of its
// rows), and of any other the first 4 KiB of each MiB. It is collective, and the ranks divide the tensors among them.
StatusOr<std::string> HashCheckpoint(const std::string& folder, int vocab_size, World& world);

// Covers config.json, apart from its layout and the keys that only say where and by what it was saved.
StatusOr<std::string> HashModelConfig(const std::string& folder);

// Covers all of a PEFT folder's tensors, and its config in the same way as HashModelConfig.
StatusOr<std::string> HashAdapter(const std::string& folder);

}  // namespace moiety
