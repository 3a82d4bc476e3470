// Keeping a folder's tensors safe from a trainer that overwrites the file.
#pragma once

#include "core/safetensors.h"
#include "parallel/world.h"

namespace moiety {

// Collective, with the same status on every rank. The same tensors, in memory that the ranks of a host share.
StatusOr<TensorSet> Snapshot(TensorSet mapped, World& world);

}  // namespace moiety
