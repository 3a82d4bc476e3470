#include "runtime/layers/decoder.h"

#include "runtime/layers/mlp.h"
#include "runtime/layers/moe.h"

namespace moiety {
namespace {

std::string LayerPrefix(int64_t layer) { return absl::StrCat("model.layers.", layer, "."); }

}  // namespace

Decoder::Decoder(Builder& builder)
    : hidden_(builder.config().hidden),
      eps_(builder.config().eps),
      residual_scale_(builder.config().residual_scale),
      vocabulary_(builder) {
  const ModelConfig& config = builder.config();
  const auto make_attention = config.attention.latent_dim > 0 ? MakeLatentAttention : MakeGroupedAttention;
  int moe_layers = 0;
  for (int index = 0; index < std::ssize(config.layers); ++index) {
    const std::string prefix = LayerPrefix(index);
    Layer& layer = layers_.emplace_back();
    layer.attention_norm = &builder.DeclareNorm(prefix + "input_layernorm", hidden_);
    layer.attention = make_attention(builder, prefix + "self_attn", index);
    layer.mlp_norm = &builder.DeclareNorm(prefix + "post_attention_layernorm", hidden_);
    if (config.layers[index].moe) {
      layer.mlp = std::make_unique<Moe>(builder, prefix, moe_layers++);
    } else {
      layer.mlp = std::make_unique<Mlp>(builder, prefix + "mlp", config.mlp_width, config.mlp_bias);
    }
  }
  final_norm_ = &builder.DeclareNorm("model.norm", hidden_);
  sublayer_scratch_ = builder.scratch();

  builder.table().AddSkipRule({"model.", ".rotary_emb.inv_freq", "rotary_emb.inv_freq, which follows from the config"});
  for (int draft = 0; draft < config.draft_layers; ++draft) {
    const std::string prefix = LayerPrefix(std::ssize(layers_) + draft);
    // transformers saves a count of 1 for any model, so only the head's own projection tells it from a layer too many.
    builder.table().AddSkipRule({prefix, "", prefix + "*, the multi-token prediction head", prefix + "eh_proj.weight"});
  }
}

View Decoder::Forward(const Step& step, Scratch scratch) const {
  Backend& backend = *step.backend;
  const int64_t rows = step.tokens.rows;
  const View residual = scratch.Take(rows, hidden_, DType::kF32);
  const View normed = scratch.Take(rows, hidden_);
  const View update = scratch.Take(rows, hidden_);
  const auto add_and_norm = [&](float scale, const Storage& weight) {
    backend.Norm({.x = update,
                  .residual = residual,
                  .x_scale = scale,
                  .weight = weight.weight.values,
                  .eps = eps_,
                  .out = normed});
  };

  backend.device().Zero(residual);
  vocabulary_.Embed(step, update);
  for (const Layer& layer : layers_) {
    add_and_norm(&layer == layers_.data() ? 1 : residual_scale_, *layer.attention_norm);
    layer.attention->Forward(step, scratch, normed, update);
    add_and_norm(residual_scale_, *layer.mlp_norm);
    layer.mlp->Forward(step, scratch, normed, update);
  }
  add_and_norm(residual_scale_, *final_norm_);
  if (step.carry) backend.device().Copy(normed, step.carry);
  return normed;
}

int64_t Decoder::ScratchBytes(int64_t rows, DType activation_dtype) const {
  constexpr int kMostViews = 16;
  const int64_t activations = sublayer_scratch_.activations + 2 * hidden_;
  const int64_t words = sublayer_scratch_.words + hidden_;
  return rows * (activations * SizeOf(activation_dtype) + words * 4) + kMostViews * Arena::kAlignment;
}

}  // namespace moiety
