#include "runtime/layers/decoder_layer.h"

#include "runtime/layers/mlp.h"
#include "runtime/layers/moe.h"

namespace moiety {
namespace {

std::unique_ptr<Attention> MakeAttention(Builder& builder, const std::string& prefix, const LayerConfig& layer,
                                         int index) {
  const std::string module = prefix + builder.config().names.attention;
  if (builder.config().attention.output_groups > 0) return MakeCompressedAttention(builder, module, layer);
  const auto make = builder.config().attention.latent_dim > 0 ? MakeLatentAttention : MakeGroupedAttention;
  return make(builder, module, index);
}

std::unique_ptr<Sublayer> MakeMlp(Builder& builder, const std::string& prefix, const LayerConfig& layer,
                                  int moe_layer) {
  if (layer.moe) return std::make_unique<Moe>(builder, prefix, moe_layer, layer.hash_routed);
  return std::make_unique<Mlp>(builder, MlpSpec{prefix + "mlp", builder.config().mlp_width, builder.config().mlp_bias});
}

}  // namespace

DecoderLayer::DecoderLayer(Builder& builder, const std::string& prefix, const LayerConfig& layer, int index,
                           int moe_layer)
    : before_attention_(builder, prefix + builder.config().names.attention_norm, prefix + "hc_attn",
                        Junction::Before::kSublayer),
      attention_(MakeAttention(builder, prefix, layer, index)),
      before_mlp_(builder, prefix + builder.config().names.mlp_norm, prefix + "hc_ffn", Junction::Before::kSublayer),
      mlp_(MakeMlp(builder, prefix, layer, moe_layer)) {}

void DecoderLayer::Forward(const Step& step, Scratch scratch, Residual& residual) const {
  before_attention_.Forward(step, residual);
  attention_->Forward(step, scratch, residual.normed, residual.update);
  before_mlp_.Forward(step, residual);
  mlp_->Forward(step, scratch, residual.normed, residual.update);
}

}  // namespace moiety
