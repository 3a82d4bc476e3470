// The whole model: an embedding, a stack of decoder layers, a final norm and the head.
#pragma once

#include <vector>

#include "runtime/layers/decoder_layer.h"
#include "runtime/layers/vocabulary.h"

namespace moiety {

class Decoder {
 public:
  // Declares every weight. Afterwards, the builder's status says whether the model can be divided among the ranks.
  explicit Decoder(Builder& builder);

  // Runs everything but the head, whose input is the result's `normed`. The result's views lie within `scratch`.
  Residual Forward(const Step& step, Scratch scratch) const;

  const Vocabulary& vocabulary() const { return vocabulary_; }
  const BufferSpecs& buffers() const { return buffers_; }
  int64_t ScratchBytes(int64_t rows, DType activation_dtype) const;

 private:
  ResidualShape shape_;
  Vocabulary vocabulary_;
  std::vector<DecoderLayer> layers_;
  ResidualNorm before_head_;
  ScratchNeed sublayer_scratch_;
  BufferSpecs buffers_;
};

}  // namespace moiety
