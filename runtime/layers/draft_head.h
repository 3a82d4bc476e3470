// A multi-token prediction head: from a token's final state and the token after it, it predicts the one after that.
#pragma once

#include <memory>
#include <string>

#include "runtime/layers/step.h"

namespace moiety {

class Builder;
class Vocabulary;

class DraftHead {
 public:
  virtual ~DraftHead() = default;

  // Of Step::carry.
  virtual int64_t carry_width() const = 0;
  virtual DType carry_dtype(DType activation_dtype) const = 0;
  virtual int64_t ScratchBytes(int64_t rows, DType activation_dtype) const = 0;

  // `step.tokens` are the tokens that follow the rows' own. It reads `step.carry` and leaves its own state there, for
  // a deeper draft. Returns the input of the model's head, [rows, hidden], within `scratch`.
  virtual View Forward(const Step& step, Scratch scratch) const = 0;
};

// The head of DeepSeek-V3, V3.2 and GLM: one more layer, under `prefix`. `moe_layer` is -1 if it has no experts.
std::unique_ptr<DraftHead> MakeLayerDraftHead(Builder& builder, const Vocabulary& vocabulary, const std::string& prefix,
                                              int moe_layer);

}  // namespace moiety
