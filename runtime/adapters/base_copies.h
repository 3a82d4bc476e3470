// Compares the copies of base weights that PEFT saves with an adapter, such as embeddings, with the live weights.
#pragma once

#include <cstdint>
#include <vector>

#include "lora/adapter.h"
#include "runtime/weights/parameter_table.h"

namespace moiety {

// For each copy, 1 if it differs from this rank's share of the live weight once it is converted to the stored type.
// Refuses a difference in a weight that an adapter cannot replace. Any thread may call it, while the base weights are
// awake and whole.
StatusOr<std::vector<uint8_t>> CompareWithBase(const std::vector<BaseCopy>& copies, const ParameterTable& table,
                                               Device& device);

// Combines the ranks' answers. A copy that differs on any rank must replace the weight on all of them, or a later push
// of base weights would reach only some shards.
std::vector<uint8_t> DiffersOnAnyRank(const std::vector<std::vector<uint8_t>>& by_rank);

}  // namespace moiety
