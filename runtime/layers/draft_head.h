// A multi-token prediction head, which drafts tokens for speculative decoding. From the model's final state at one
// token and the id of the next token, it predicts the token after that. The state that it reads is called the carry.
#pragma once

#include <memory>

#include "runtime/layers/residual.h"
#include "runtime/layers/vocabulary.h"

namespace moiety {

class DraftHead {
 public:
  virtual ~DraftHead() = default;

  virtual int64_t carry_width() const = 0;
  virtual DType carry_dtype(DType activation_dtype) const = 0;
  // The part of a final residual that is the carry. Copy it out of the scratch memory before calling Forward.
  virtual View CarryOf(const Residual& residual) const = 0;
  // A head is declared after the model, so these two cover the needs of both.
  virtual const BufferSpecs& buffers() const = 0;
  virtual int64_t ScratchBytes(int64_t rows, DType activation_dtype) const = 0;

  // `step.tokens` are the tokens that follow the rows' own. It reads the dense `carry`, and overwrites it with its own
  // final state, for the next draft. Returns the input for the model's head, [rows, hidden], within `scratch`.
  virtual View Forward(const Step& step, Scratch scratch, View carry) const = 0;
};

// `vocabulary` must outlive the head. If the head has experts, `moe_layer` is their layer of the placement.
std::unique_ptr<DraftHead> MakeDraftHead(Builder& builder, const Vocabulary& vocabulary, const DraftHeadConfig& config,
                                         int moe_layer);

}  // namespace moiety
