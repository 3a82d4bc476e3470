#include "runtime/layers/decoder.h"

namespace moiety {
namespace {

std::vector<DecoderLayer> DeclareLayers(Builder& builder) {
  std::vector<DecoderLayer> layers;
  layers.reserve(builder.config().layers.size());
  int moe_layers = 0;
  for (const LayerConfig& layer : builder.config().layers) {
    const std::string prefix = builder.config().LayerPrefix(layers.size());
    layers.emplace_back(builder, prefix, layer, layer.has_experts() ? moe_layers++ : -1);
  }
  return layers;
}

}  // namespace

Decoder::Decoder(Builder& builder)
    : shape_(builder.config()),
      vocabulary_(builder),
      layers_(DeclareLayers(builder)),
      before_head_(builder, "", builder.config().names.final_norm, ResidualNorm::Before::kHead),
      sublayer_scratch_(builder.scratch()),
      buffers_(builder.buffers()) {
  ParameterTable& table = builder.table();
  table.AddSkipRule({"", ".rotary_emb.inv_freq", "rotary_emb.inv_freq, which follows from the config"});
  for (const DraftTensors& stored : builder.config().draft.stored) {
    table.AddUnadaptedPart({stored.prefix, kDraftHeadPart});
    table.AddSkipRule({stored.prefix, "", absl::StrCat(stored.prefix, "*, ", stored.description), stored.marker});
  }
  for (const std::string& prefix : builder.config().vision.prefixes) {
    table.AddUnadaptedPart({prefix, "the vision tower"});
    table.AddSkipRule({prefix, "", prefix + "*, which reads images; only the text model is served"});
  }
}

Residual Decoder::Forward(const Step& step, Scratch scratch) const {
  Residual residual = shape_.Start(step, scratch);
  vocabulary_.Embed(step, residual.update);
  for (const DecoderLayer& layer : layers_) layer.Forward(step, scratch, residual);
  before_head_.Forward(step, residual);
  return residual;
}

int64_t Decoder::ScratchBytes(int64_t rows, DType activation_dtype) const {
  return shape_.ScratchBytes(sublayer_scratch_, rows, activation_dtype);
}

}  // namespace moiety
