// What --num-speculative-tokens adds to a model.
#pragma once

#include <memory>
#include <string>

#include "runtime/layers/decoder.h"
#include "runtime/layers/draft_head.h"

namespace moiety {

// Refuses a model that cannot draft. `checkpoint` is optional.
Status CheckDraftHead(const ModelConfig& config, const TensorSet* checkpoint);

// InitialPlacement with one more layer, for the head. A map may leave that layer out.
StatusOr<Placement> PlacementWithDraftHead(const PlacementShape& shape, const std::string& expert_map);

// After the decoder.
std::unique_ptr<DraftHead> DeclareDraftHead(Builder& builder, const Decoder& decoder);

}  // namespace moiety
