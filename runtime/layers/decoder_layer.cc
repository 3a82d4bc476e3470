#include "runtime/layers/decoder_layer.h"

#include <variant>

#include "runtime/layers/attention.h"
#include "runtime/layers/mlp.h"
#include "runtime/layers/moe.h"

namespace moiety {
namespace {

std::unique_ptr<Sublayer> MakeAnyAttention(Builder& builder, const std::string& prefix, const LayerConfig& layer) {
  const std::string module = prefix + builder.config().names.attention;
  return std::visit([&](const auto& config) { return MakeAttention(builder, module, config); }, layer.attention);
}

std::unique_ptr<Sublayer> MakeFeedForward(Builder& builder, const std::string& prefix, const LayerConfig& layer,
                                          int moe_layer) {
  if (const auto* moe = std::get_if<MoeLayerConfig>(&layer.feed_forward)) {
    return std::make_unique<Moe>(builder, prefix, *moe, moe_layer);
  }
  const auto& mlp = std::get<MlpConfig>(layer.feed_forward);
  return std::make_unique<Mlp>(builder, MlpSpec{prefix + "mlp", mlp.width, mlp.bias});
}

}  // namespace

DecoderLayer::DecoderLayer(Builder& builder, const std::string& prefix, const LayerConfig& config, int moe_layer)
    : before_attention_(builder, prefix, builder.config().names.attention_norm, ResidualNorm::Before::kAttention),
      attention_(MakeAnyAttention(builder, prefix, config)),
      before_mlp_(builder, prefix, builder.config().names.mlp_norm, ResidualNorm::Before::kMlp),
      feed_forward_(MakeFeedForward(builder, prefix, config, moe_layer)) {}

void DecoderLayer::Forward(const Step& step, Scratch scratch, Residual& residual) const {
  before_attention_.Forward(step, residual);
  attention_->Forward(step, scratch, residual.normed, residual.update);
  before_mlp_.Forward(step, residual);
  feed_forward_->Forward(step, scratch, residual.normed, residual.update);
}

}  // namespace moiety
