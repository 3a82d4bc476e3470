// Attention and then an MLP or experts, each behind its junction.
#pragma once

#include <memory>
#include <string>

#include "runtime/layers/attention.h"
#include "runtime/layers/residual.h"

namespace moiety {

class DecoderLayer {
 public:
  // `prefix` is the layer's path, with its final dot. A draft head's layer has the `index` after the model's last.
  // `moe_layer` is its layer of the placement, if it has experts.
  DecoderLayer(Builder& builder, const std::string& prefix, const LayerConfig& layer, int index, int moe_layer);

  // Leaves its result in `residual.update`, for the next junction.
  void Forward(const Step& step, Scratch scratch, Residual& residual) const;

 private:
  Junction before_attention_;
  std::unique_ptr<Attention> attention_;
  Junction before_mlp_;
  std::unique_ptr<Sublayer> mlp_;
};

}  // namespace moiety
