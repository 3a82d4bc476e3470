#include "runtime/layers/decoder.h"

namespace moiety {
namespace {

std::string LayerPrefix(const ModelConfig& config, int64_t layer) {
  return absl::StrCat(config.names.layers, ".", layer, ".");
}

std::vector<DecoderLayer> DeclareLayers(Builder& builder) {
  std::vector<DecoderLayer> layers;
  int moe_layers = 0;
  for (const LayerConfig& layer : builder.config().layers) {
    const auto index = static_cast<int>(layers.size());
    layers.emplace_back(builder, LayerPrefix(builder.config(), index), layer, index, layer.moe ? moe_layers++ : -1);
  }
  return layers;
}

void SkipDraftHeads(const ModelConfig& config, ParameterTable& table) {
  if (config.streams.mixed()) {
    table.AddDraftPrefix("mtp.");
    table.AddSkipRule({"mtp.", "", "mtp.*, the draft head"});
    // Drafting lifts that rule, and uses only the first head.
    for (int draft = 1; draft < config.draft_layers; ++draft) {
      const std::string prefix = absl::StrCat("mtp.", draft, ".");
      table.AddSkipRule({prefix, "", prefix + "*, a later draft head"});
    }
    return;
  }
  for (int draft = 0; draft < config.draft_layers; ++draft) {
    const std::string prefix = LayerPrefix(config, std::ssize(config.layers) + draft);
    table.AddDraftPrefix(prefix);
    // transformers saves a count of 1 for any model, so only the head's own projection tells it from a layer too many.
    table.AddSkipRule({prefix, "", prefix + "*, the multi-token prediction head", prefix + "eh_proj.weight"});
  }
}

}  // namespace

Decoder::Decoder(Builder& builder)
    : shape_(builder.config()),
      vocabulary_(builder),
      layers_(DeclareLayers(builder)),
      before_head_(builder, builder.config().names.final_norm, "hc_head"),
      sublayer_scratch_(builder.scratch()) {
  builder.table().AddSkipRule({"model.", ".rotary_emb.inv_freq", "rotary_emb.inv_freq, which follows from the config"});
  SkipDraftHeads(builder.config(), builder.table());
}

View Decoder::Forward(const Step& step, Scratch scratch) const {
  Residual residual = shape_.Start(step, scratch);
  vocabulary_.Embed(step, residual.update);
  for (const DecoderLayer& layer : layers_) layer.Forward(step, scratch, residual);
  before_head_.Forward(step, residual);
  // Under hyper-connections a draft head reads the streams themselves.
  if (step.carry) step.backend->device().Copy(residual.joins.cols > 0 ? residual.state : residual.normed, step.carry);
  return residual.normed;
}

int64_t Decoder::ScratchBytes(int64_t rows, DType activation_dtype) const {
  return shape_.ScratchBytes(sublayer_scratch_, rows, activation_dtype);
}

}  // namespace moiety
