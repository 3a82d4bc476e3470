// The model: a stack of pre-norm layers between an embedding and a head.
#pragma once

#include <vector>

#include "runtime/layers/decoder_layer.h"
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
  ResidualShape shape_;
  Vocabulary vocabulary_;
  std::vector<DecoderLayer> layers_;
  Junction before_head_;
  ScratchNeed sublayer_scratch_;
};

}  // namespace moiety
