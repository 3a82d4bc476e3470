// The dense gated MLP.
#pragma once

#include <string>

#include "runtime/layers/linear.h"

namespace moiety {

class Mlp final : public Sublayer {
 public:
  Mlp(Builder& builder, const std::string& module, int64_t width, bool bias);

  void Forward(const Step& step, Scratch scratch, View x, View out) const override;
  // Leaves the sum over the group to the caller.
  void ForwardPartial(const Step& step, Scratch scratch, View x, View out) const;
  int64_t scratch_per_row() const { return 3 * down_.weight().in(); }

 private:
  Linear gate_up_;
  Linear down_;
};

}  // namespace moiety
