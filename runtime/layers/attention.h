// Builds the attention sublayer for each kind of AttentionConfig. Every kind divides its heads among the ranks of the
// tensor-parallel group, and sums its output over them.
#pragma once

#include <memory>
#include <string>

#include "runtime/layers/builder.h"
#include "runtime/layers/step.h"

namespace moiety {

// `module` is the sublayer's path, such as "model.layers.3.self_attn".
std::unique_ptr<Sublayer> MakeAttention(Builder& builder, const std::string& module, const GqaConfig& config);
std::unique_ptr<Sublayer> MakeAttention(Builder& builder, const std::string& module, const MlaConfig& config);
std::unique_ptr<Sublayer> MakeAttention(Builder& builder, const std::string& module, const CompressedConfig& config);
std::unique_ptr<Sublayer> MakeAttention(Builder& builder, const std::string& module, const DeltaNetConfig& config);
std::unique_ptr<Sublayer> MakeAttention(Builder& builder, const std::string& module, const Mamba2Config& config);

}  // namespace moiety
