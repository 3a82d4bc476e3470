#include "runtime/layers/draft_head.h"

#include <variant>

#include "runtime/layers/decoder_layer.h"
#include "runtime/layers/linear.h"

namespace moiety {
namespace {

// What both kinds of input start from: the next token's embedding and the carry, each with a norm of its own.
struct DraftSources {
  DraftSources(Builder& builder, const Vocabulary& model_vocabulary, const DraftHeadConfig& config)
      : hidden(builder.config().hidden),
        eps(builder.config().eps),
        vocabulary(model_vocabulary),
        token_norm(builder.DeclareNorm(config.prefix + config.token_norm, hidden)),
        state_norm(builder.DeclareNorm(config.prefix + config.state_norm, hidden)) {}

  int64_t hidden;
  float eps;
  const Vocabulary& vocabulary;
  const Storage& token_norm;
  const Storage& state_norm;
};

// The carry is the model's final normalised hidden state. The head's residual starts as
// projection(concatenate(norm(embedding), norm(carry))).
class ConcatenatedInput {
 public:
  using Config = ConcatenatedDraftInput;

  ConcatenatedInput(Builder& builder, const DraftSources& sources, const std::string& prefix, const Config& names)
      : sources_(sources),
        norm_offset_(builder.config().norm_offset),
        projection_(builder,
                    {.weight = {.parts = {WholePart(prefix + names.projection, sources.hidden, 2 * sources.hidden)}},
                     .never_packed = true}) {
    builder.NeedScratch(2 * sources.hidden);
  }

  int64_t carry_width() const { return sources_.hidden; }
  static DType CarryType(DType activation_dtype) { return activation_dtype; }
  static View CarryOf(const Residual& residual) { return residual.normed; }

  void Forward(const Step& step, Scratch scratch, View carry, const Residual& residual) const {
    const int64_t hidden = sources_.hidden;
    const auto norm = [&](View x, const Storage& weight, View to) {
      step.backend->Norm(
          {.x = x, .weight = weight.weight.values, .eps = sources_.eps, .out = to, .weight_offset = norm_offset_});
    };
    const View out = residual.update;
    const View both = scratch.Take(out.rows, 2 * hidden);
    sources_.vocabulary.Embed(step, out);
    norm(out, sources_.token_norm, both.Cols(0, hidden));
    norm(carry, sources_.state_norm, both.Cols(hidden, hidden));
    projection_.Forward(step, both, out);
  }

 private:
  DraftSources sources_;
  float norm_offset_;
  Linear projection_;
};

// The carry is the model's residual streams. Stream i of the head starts as
// token_projection(norm(embedding)) + state_projection(norm(stream i of the carry)).
class PerStreamInput {
 public:
  using Config = PerStreamDraftInput;

  PerStreamInput(Builder& builder, const DraftSources& sources, const std::string& prefix, const Config& names)
      : sources_(sources),
        streams_(ResidualShape(builder.config()).state_width() / sources.hidden),
        token_projection_(builder, Square(prefix + names.token_projection, sources.hidden)),
        state_projection_(builder, Square(prefix + names.state_projection, sources.hidden)) {
    builder.NeedScratch(carry_width());
  }

  int64_t carry_width() const { return streams_ * sources_.hidden; }
  static DType CarryType(DType /*activation_dtype*/) { return DType::kF32; }
  static View CarryOf(const Residual& residual) { return residual.state; }

  void Forward(const Step& step, Scratch scratch, View carry, const Residual& residual) const {
    const auto& [hidden, eps, vocabulary, token_norm, state_norm] = sources_;
    vocabulary.Embed(step, residual.normed);
    step.backend->Norm({.x = residual.normed, .weight = token_norm.weight.values, .eps = eps, .out = residual.normed});
    token_projection_.Forward(step, residual.normed, residual.update);

    // Each stream is treated as a row. The norm kernel takes F32 only as its residual, so the carry is passed as the
    // residual, with zeros to add to it.
    const View normed = scratch.Take(residual.state.rows * streams_, hidden);
    step.backend->device().Zero(normed);
    step.backend->Norm({.x = normed,
                        .residual = carry.Shaped(normed.rows, hidden),
                        .weight = state_norm.weight.values,
                        .eps = eps,
                        .out = normed});
    step.backend->Linear(
        {.x = normed, .weight = state_projection_.weight(), .out = residual.state.Shaped(normed.rows, hidden)});
  }

 private:
  static WeightSpec Square(const std::string& module, int64_t size) {
    return {.weight = {.parts = {WholePart(module, size, size)}}};
  }

  DraftSources sources_;
  int64_t streams_;
  Linear token_projection_;
  Linear state_projection_;
};

// One of the inputs above, then a decoder layer and a final norm.
template <typename Input>
class LayerDraftHead final : public DraftHead {
 public:
  LayerDraftHead(Builder& builder, const Vocabulary& vocabulary, const DraftHeadConfig& config, int moe_layer)
      : shape_(builder.config()),
        input_(builder, {builder, vocabulary, config}, config.prefix, std::get<typename Input::Config>(config.input)),
        layer_(builder, config.prefix + config.layer_path, config.layer, moe_layer),
        before_head_(builder, config.prefix, config.final_norm, ResidualNorm::Before::kHead),
        sublayer_scratch_(builder.scratch()),
        buffers_(builder.buffers()) {}

  int64_t carry_width() const override { return input_.carry_width(); }
  DType carry_dtype(DType activation_dtype) const override { return Input::CarryType(activation_dtype); }
  View CarryOf(const Residual& residual) const override { return Input::CarryOf(residual); }
  const BufferSpecs& buffers() const override { return buffers_; }
  int64_t ScratchBytes(int64_t rows, DType activation_dtype) const override {
    return shape_.ScratchBytes(sublayer_scratch_, rows, activation_dtype);
  }

  View Forward(const Step& step, Scratch scratch, View carry) const override {
    Residual residual = shape_.Start(step, scratch);
    input_.Forward(step, scratch, carry, residual);
    layer_.Forward(step, scratch, residual);
    before_head_.Forward(step, residual);
    step.backend->device().Copy(CarryOf(residual), carry);
    return residual.normed;
  }

 private:
  ResidualShape shape_;
  Input input_;
  DecoderLayer layer_;
  ResidualNorm before_head_;
  ScratchNeed sublayer_scratch_;
  BufferSpecs buffers_;
};

}  // namespace

std::unique_ptr<DraftHead> MakeDraftHead(Builder& builder, const Vocabulary& vocabulary, const DraftHeadConfig& config,
                                         int moe_layer) {
  builder.table().BeginDraftHead(config.prefix);
  for (const std::string& copy : config.vocabulary_copies) {
    const std::string name = config.prefix + copy;
    builder.table().AddSkipRule({name, "", name + ", which repeats the model's own"});
  }
  if (std::holds_alternative<PerStreamDraftInput>(config.input)) {
    return std::make_unique<LayerDraftHead<PerStreamInput>>(builder, vocabulary, config, moe_layer);
  }
  return std::make_unique<LayerDraftHead<ConcatenatedInput>>(builder, vocabulary, config, moe_layer);
}

}  // namespace moiety
