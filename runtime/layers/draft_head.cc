#include "runtime/layers/draft_head.h"

#include "runtime/layers/decoder_layer.h"
#include "runtime/layers/linear.h"
#include "runtime/layers/vocabulary.h"

namespace moiety {
namespace {

class LayerDraftHead final : public DraftHead {
 public:
  LayerDraftHead(Builder& builder, const Vocabulary& vocabulary, const std::string& prefix, int moe_layer)
      : hidden_(builder.config().hidden),
        eps_(builder.config().eps),
        shape_(builder.config()),
        vocabulary_(vocabulary),
        token_norm_(builder.DeclareNorm(prefix + "enorm", hidden_)),
        carry_norm_(builder.DeclareNorm(prefix + "hnorm", hidden_)),
        join_(builder.DeclareWeight(
            {.target = {.parts = {WholePart(prefix + "eh_proj", hidden_, 2 * hidden_)}}, .plain = true})),
        layer_(builder, prefix, {.moe = moe_layer >= 0, .has_indexer = true, .selects = true},
               static_cast<int>(builder.config().layers.size()), moe_layer),
        last_(builder, prefix + "shared_head.norm") {
    builder.NeedScratch(2 * hidden_);
    sublayer_scratch_ = builder.scratch();
    for (const char* repeated : {"embed_tokens.weight", "shared_head.head.weight"}) {
      builder.table().AddSkipRule({prefix + repeated, "", prefix + repeated + ", which repeats the model's own"});
    }
  }

  int64_t carry_width() const override { return hidden_; }
  DType carry_dtype(DType activation_dtype) const override { return activation_dtype; }
  int64_t ScratchBytes(int64_t rows, DType activation_dtype) const override {
    return shape_.ScratchBytes(sublayer_scratch_, rows, activation_dtype);
  }

  View Forward(const Step& step, Scratch scratch) const override {
    Residual residual = shape_.Start(step, scratch);
    Join(step, scratch, residual.update);
    layer_.Forward(step, scratch, residual);
    last_.Forward(step, residual);
    step.backend->device().Copy(residual.normed, step.carry);
    return residual.normed;
  }

 private:
  void Join(const Step& step, Scratch scratch, View out) const {
    const View both = scratch.Take(out.rows, 2 * hidden_);
    vocabulary_.Embed(step, out);
    step.backend->Norm({.x = out, .weight = token_norm_.weight.values, .eps = eps_, .out = both.Cols(0, hidden_)});
    step.backend->Norm(
        {.x = step.carry, .weight = carry_norm_.weight.values, .eps = eps_, .out = both.Cols(hidden_, hidden_)});
    join_.Forward(step, both, out);
  }

  int64_t hidden_;
  float eps_;
  ResidualShape shape_;
  const Vocabulary& vocabulary_;
  const Storage& token_norm_;
  const Storage& carry_norm_;
  Linear join_;
  DecoderLayer layer_;
  Junction last_;
  ScratchNeed sublayer_scratch_;
};

}  // namespace

std::unique_ptr<DraftHead> MakeLayerDraftHead(Builder& builder, const Vocabulary& vocabulary, const std::string& prefix,
                                              int moe_layer) {
  return std::make_unique<LayerDraftHead>(builder, vocabulary, prefix, moe_layer);
}

}  // namespace moiety
