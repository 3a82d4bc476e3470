// One pre-norm transformer layer: attention, and then a dense MLP or a mixture of experts.
#pragma once

#include <memory>
#include <string>

#include "runtime/layers/residual.h"

namespace moiety {

class DecoderLayer {
 public:
  // `prefix` is the layer's path, with a final dot. `moe_layer` is its layer of the placement, if it has experts.
  DecoderLayer(Builder& builder, const std::string& prefix, const LayerConfig& config, int moe_layer);

  // Leaves the last sublayer's output in `residual.update`, for the next ResidualNorm to add.
  void Forward(const Step& step, Scratch scratch, Residual& residual) const;

 private:
  ResidualNorm before_attention_;
  std::unique_ptr<Sublayer> attention_;
  ResidualNorm before_mlp_;
  std::unique_ptr<Sublayer> feed_forward_;
};

}  // namespace moiety
