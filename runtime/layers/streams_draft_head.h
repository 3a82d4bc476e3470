// The multi-token prediction head of a model with hyper-connections.
#pragma once

#include <memory>
#include <string>

#include "runtime/layers/draft_head.h"
#include "runtime/layers/vocabulary.h"

namespace moiety {

// `vocabulary` must outlive the head. `moe_layer` is its layer of the placement.
std::unique_ptr<DraftHead> MakeStreamsDraftHead(Builder& builder, const Vocabulary& vocabulary,
                                                const std::string& prefix, int moe_layer);

}  // namespace moiety
