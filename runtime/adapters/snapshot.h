// Copies an adapter's tensors out of their mapped file, so that a trainer that later overwrites it cannot change them.
#pragma once

#include "core/safetensors.h"
#include "parallel/world.h"

namespace moiety {

// Collective, with the same status on every rank. Returns the same tensors, in one copy per host that its ranks share.
StatusOr<TensorSet> Snapshot(TensorSet mapped, World& world);

}  // namespace moiety
