// The mixture-of-experts block: router, routed experts and shared experts.
#pragma once

#include <optional>
#include <string>

#include "runtime/layers/linear.h"
#include "runtime/layers/mlp.h"

namespace moiety {

class Moe final : public Sublayer {
 public:
  // `prefix` is the layer's path, with its final dot. If `hash_routed`, a row's token id chooses its experts.
  Moe(Builder& builder, const std::string& prefix, int moe_layer, bool hash_routed);

  void Forward(const Step& step, Scratch scratch, View x, View out) const override;

 private:
  void DeclareRouter(Builder& builder, const std::string& prefix, bool hash_routed);
  void DeclareExperts(Builder& builder, const std::string& prefix);
  Routes Route(const Step& step, Scratch& scratch, View x) const;
  void ApplyExperts(const Step& step, const Tokens& tokens, View out) const;

  int moe_layer_;
  RouterRule rule_;
  Activation activation_;
  int mixed_in_;  // Shared experts that have slots like the routed ones.
  int first_slot_;
  int total_slots_;
  bool adds_down_bias_;  // Of the ranks that split an expert, one does.
  Linear router_;
  const Storage* router_bias_ = nullptr;  // These three are optional.
  const Storage* correction_bias_ = nullptr;
  const Storage* token_experts_ = nullptr;
  Linear gate_up_;
  Linear down_;
  std::optional<Mlp> shared_;
};

}  // namespace moiety
