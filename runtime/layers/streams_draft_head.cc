#include "runtime/layers/streams_draft_head.h"

#include "runtime/layers/decoder_layer.h"
#include "runtime/layers/linear.h"

namespace moiety {
namespace {

// Stream i starts as e_proj(enorm(the next token's embedding)) + h_proj(hnorm(the carried stream i)).
class StreamsDraftHead final : public DraftHead {
 public:
  StreamsDraftHead(Builder& builder, const std::string& prefix, const Vocabulary& vocabulary, int moe_layer)
      : hidden_(builder.config().hidden),
        streams_(builder.config().streams.count),
        eps_(builder.config().eps),
        shape_(builder.config()),
        vocabulary_(vocabulary),
        token_norm_(builder.DeclareNorm(prefix + "enorm", hidden_)),
        state_norm_(builder.DeclareNorm(prefix + "hnorm", hidden_)),
        token_projection_(builder, ShardAxis::kNone, LoraStages::kAll,
                          {WholePart(prefix + "e_proj", hidden_, hidden_)}),
        state_projection_(builder, ShardAxis::kNone, LoraStages::kAll,
                          {WholePart(prefix + "h_proj", hidden_, hidden_)}),
        layer_(builder, prefix, {.moe = true, .window = builder.config().layers.front().window},
               static_cast<int>(builder.config().layers.size()), moe_layer),
        before_head_(builder, prefix + "norm", prefix + "hc_head", Junction::Before::kHead) {
    builder.NeedScratch(streams_ * hidden_);
    sublayer_scratch_ = builder.scratch();
    for (const char* repeated : {"emb.tok_emb.weight", "head.weight"}) {
      builder.table().AddSkipRule({prefix + repeated, "", prefix + repeated + ", which repeats the model's own"});
    }
  }

  int64_t carry_width() const override { return streams_ * hidden_; }
  DType carry_dtype(DType /*activation_dtype*/) const override { return DType::kF32; }
  int64_t ScratchBytes(int64_t rows, DType activation_dtype) const override {
    return shape_.ScratchBytes(sublayer_scratch_, rows, activation_dtype);
  }

  View Forward(const Step& step, Scratch scratch) const override {
    Residual residual = shape_.Start(step, scratch);
    vocabulary_.Embed(step, residual.normed);
    step.backend->Norm(
        {.x = residual.normed, .weight = token_norm_.weight.values, .eps = eps_, .out = residual.normed});
    token_projection_.Forward(step, residual.normed, residual.update);
    ProjectCarry(step, scratch, residual.state);
    layer_.Forward(step, scratch, residual);
    before_head_.Forward(step, residual);
    step.backend->device().Copy(residual.state, step.carry);
    return residual.normed;
  }

 private:
  // Each stream is a row of its own here. A norm reads F32 only as its residual, to which it adds zeros.
  void ProjectCarry(const Step& step, Scratch scratch, View state) const {
    const View normed = scratch.Take(state.rows * streams_, hidden_);
    step.backend->device().Zero(normed);
    step.backend->Norm({.x = normed,
                        .residual = step.carry.Shaped(normed.rows, hidden_),
                        .weight = state_norm_.weight.values,
                        .eps = eps_,
                        .out = normed});
    step.backend->Linear(
        {.x = normed, .weight = state_projection_.weight(), .out = state.Shaped(normed.rows, hidden_)});
  }

  int64_t hidden_;
  int64_t streams_;
  float eps_;
  ResidualShape shape_;
  const Vocabulary& vocabulary_;
  const Storage& token_norm_;
  const Storage& state_norm_;
  Linear token_projection_;
  Linear state_projection_;
  DecoderLayer layer_;
  Junction before_head_;
  ScratchNeed sublayer_scratch_;
};

}  // namespace

std::unique_ptr<DraftHead> MakeStreamsDraftHead(Builder& builder, const Vocabulary& vocabulary,
                                                const std::string& prefix, int moe_layer) {
  return std::make_unique<StreamsDraftHead>(builder, prefix, vocabulary, moe_layer);
}

}  // namespace moiety
