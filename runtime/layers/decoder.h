// The model: a stack of pre-norm layers between an embedding and a head.
#pragma once

#include <memory>
#include <vector>

#include "runtime/layers/attention.h"
#include "runtime/layers/vocabulary.h"

namespace moiety {

class Decoder {
 public:
  // Declares every weight. The builder's status tells whether the layout divides.
  explicit Decoder(Builder& builder);

  // Returns the final normalised hidden state, [rows, hidden], within `scratch`.
  View Forward(const Step& step, Scratch scratch) const;

  const Vocabulary& vocabulary() const { return vocabulary_; }
  int64_t ScratchBytes(int64_t rows, DType activation_dtype) const;

 private:
  struct Layer {
    const Storage* attention_norm = nullptr;
    std::unique_ptr<Attention> attention;
    const Storage* mlp_norm = nullptr;
    std::unique_ptr<Sublayer> mlp;
  };

  int hidden_;
  float eps_;
  float residual_scale_;
  Vocabulary vocabulary_;
  std::vector<Layer> layers_;
  const Storage* final_norm_ = nullptr;
  ScratchNeed sublayer_scratch_;
};

}  // namespace moiety
