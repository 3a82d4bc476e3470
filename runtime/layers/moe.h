// The mixture-of-experts block: router, routed experts and shared experts.
#pragma once

#include <optional>
#include <string>

#include "runtime/layers/linear.h"
#include "runtime/layers/mlp.h"

namespace moiety {

class Moe final : public Sublayer {
 public:
  // `prefix` is the layer's path, with its final dot.
  Moe(Builder& builder, const std::string& prefix, int moe_layer);

  void Forward(const Step& step, Scratch scratch, View x, View out) const override;

 private:
  void DeclareExperts(Builder& builder, const std::string& prefix);
  Routes Route(const Step& step, Scratch& scratch, View x) const;

  int moe_layer_;
  RouterRule rule_;
  int mixed_in_;  // Shared experts that have slots like the routed ones.
  int first_slot_;
  int total_slots_;
  Linear router_;
  const Storage* correction_bias_ = nullptr;
  Linear gate_up_;
  Linear down_;
  std::optional<Mlp> shared_;
};

}  // namespace moiety
