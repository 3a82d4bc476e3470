#include "runtime/layers/decoder_layer.h"

#include "runtime/layers/mlp.h"
#include "runtime/layers/moe.h"

namespace moiety {
namespace {

std::unique_ptr<Attention> MakeAttention(Builder& builder, const std::string& prefix, int index) {
  const auto make = builder.config().attention.latent_dim > 0 ? MakeLatentAttention : MakeGroupedAttention;
  return make(builder, prefix + "self_attn", index);
}

std::unique_ptr<Sublayer> MakeMlp(Builder& builder, const std::string& prefix, const LayerConfig& layer,
                                  int moe_layer) {
  if (layer.moe) return std::make_unique<Moe>(builder, prefix, moe_layer);
  return std::make_unique<Mlp>(builder, prefix + "mlp", builder.config().mlp_width, builder.config().mlp_bias);
}

}  // namespace

DecoderLayer::DecoderLayer(Builder& builder, const std::string& prefix, const LayerConfig& layer, int index,
                           int moe_layer)
    : before_attention_(builder, prefix + "input_layernorm"),
      attention_(MakeAttention(builder, prefix, index)),
      before_mlp_(builder, prefix + "post_attention_layernorm"),
      mlp_(MakeMlp(builder, prefix, layer, moe_layer)) {}

void DecoderLayer::Forward(const Step& step, Scratch scratch, Residual& residual) const {
  before_attention_.Forward(step, residual);
  attention_->Forward(step, scratch, residual.normed, residual.update);
  before_mlp_.Forward(step, residual);
  mlp_->Forward(step, scratch, residual.normed, residual.update);
}

}  // namespace moiety
