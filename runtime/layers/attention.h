// Self-attention, cut across its tensor-parallel group by heads.
#pragma once

#include <memory>
#include <string>

#include "runtime/layers/builder.h"
#include "runtime/layers/step.h"

namespace moiety {

class Attention : public Sublayer {};

std::unique_ptr<Attention> MakeGroupedAttention(Builder& builder, const std::string& module, int layer);
std::unique_ptr<Attention> MakeLatentAttention(Builder& builder, const std::string& module, int layer);
std::unique_ptr<Attention> MakeCompressedAttention(Builder& builder, const std::string& module,
                                                   const LayerConfig& layer);

}  // namespace moiety
