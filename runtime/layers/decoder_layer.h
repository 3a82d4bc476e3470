// One pre-norm transformer layer: attention or a recurrent sublayer, and then a dense MLP or a mixture of experts. It
// may lack either half.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "runtime/layers/residual.h"

namespace moiety {

class DecoderLayer {
 public:
  // `prefix` is the layer's path, with a final dot. `moe_layer` is its layer of the placement, if it has experts.
  DecoderLayer(Builder& builder, const std::string& prefix, const LayerConfig& config, int moe_layer);

  // Leaves the last sublayer's output in `residual.update`, for the next ResidualNorm to add.
  void Forward(const Step& step, Scratch scratch, Residual& residual) const;

 private:
  struct Half {
    ResidualNorm norm;
    std::unique_ptr<Sublayer> sublayer;
  };

  std::vector<Half> halves_;
};

}  // namespace moiety
