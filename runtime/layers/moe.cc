#include "runtime/layers/moe.h"

namespace moiety {

Moe::Moe(Builder& builder, const std::string& prefix, int moe_layer)
    : moe_layer_(moe_layer), rule_(builder.config().moe.rule) {
  const MoeConfig& config = builder.config().moe;
  const int hidden = builder.config().hidden;
  const Placement& placement = builder.table().placement();
  mixed_in_ = placement.experts - config.experts;
  first_slot_ = builder.topology().ep_rank() * placement.slots_per_rank();
  total_slots_ = placement.slots;

  LoraPart router = WholePart("", config.experts, hidden);
  router.modules.clear();
  for (const std::string& name : config.names.router) router.modules.push_back(prefix + name);
  if (config.correction_bias) {
    correction_bias_ = &builder.DeclareFloatVector(router.modules.front() + ".e_score_correction_bias", config.experts);
  }
  router_ = Linear(builder.DeclareWeight({.target = {.parts = {std::move(router)}, .replaceable = true}}));
  DeclareExperts(builder, prefix);
  if (config.shared_experts > mixed_in_) {
    shared_.emplace(builder, prefix + config.names.shared, int64_t{config.width} * config.shared_experts, false);
  }
  builder.NeedScratch(shared_ ? hidden + shared_->scratch_per_row() : 0,
                      config.experts + 2 * (rule_.top_k + mixed_in_));
}

void Moe::DeclareExperts(Builder& builder, const std::string& prefix) {
  const MoeConfig& config = builder.config().moe;
  const MoeNames& names = config.names;
  const int hidden = builder.config().hidden;
  const bool whole = builder.topology().expert_parallel;
  const Range mine =
      whole ? Range{0, config.width}
            : builder.Share(config.width, 1, "without --enable-expert-parallel, an expert's intermediate size");

  const auto named = [&](LoraPart part, const std::vector<std::string>& leaves) {
    if (mixed_in_ > 0) part.shared_modules = {absl::StrCat(prefix, names.shared, ".", leaves.back())};
    part.modules.clear();
    for (const std::string& experts : names.experts) {
      for (const std::string& leaf : leaves) part.modules.push_back(absl::StrCat(prefix, experts, ".{e}.", leaf));
    }
    return part;
  };
  const auto declare = [&](LoraCut cut, std::vector<LoraPart> parts, const std::string& fused,
                           const std::string& stacked) {
    WeightSpec spec{.target = {.cut = whole ? LoraCut::kNone : cut,
                               .parts = std::move(parts),
                               .moe_layer = moe_layer_,
                               .experts = config.experts,
                               .shared_experts = mixed_in_},
                    .dummy_gain = cut == LoraCut::kInputs ? kDummyOutputGain : 1};
    if (!stacked.empty()) spec.target.fused_parameters.push_back(prefix + stacked);
    for (const std::string& experts : names.experts)
      spec.target.fused_parameters.push_back(absl::StrCat(prefix, experts, ".", fused));
    return Linear(builder.DeclareWeight(std::move(spec)));
  };
  const LoraPart inward = RowsPart("", config.width, hidden, mine);
  gate_up_ = declare(LoraCut::kOutputs, {named(inward, names.gate), named(inward, names.up)}, "gate_up_proj",
                     names.stacked_gate_up);
  down_ = declare(LoraCut::kInputs, {named(ColsPart("", hidden, config.width, mine), names.down)}, "down_proj",
                  names.stacked_down);
}

Routes Moe::Route(const Step& step, Scratch& scratch, View x) const {
  const int routes_per_row = rule_.top_k + mixed_in_;
  const View logits = scratch.Take(x.rows, router_.weight().out(), DType::kF32);
  const Routes routes = {scratch.Take(x.rows, routes_per_row, DType::kI32),
                         scratch.Take(x.rows, routes_per_row, DType::kF32)};
  const bool adapted = static_cast<bool>(router_.lora(step, step.adapters));
  if (adapted) router_.Forward(step, x, logits);
  const View loads = step.expert_tables->loads();
  step.backend->Route({.x = x,
                       .weight = adapted ? Weight{} : router_.weight(),
                       .logits = logits,
                       .bias = correction_bias_ != nullptr ? correction_bias_->weight.values : View{},
                       .rule = rule_,
                       .appended = mixed_in_,
                       .sequences = step.attention.sequences,
                       .replicas = step.expert_tables->replicas(moe_layer_),
                       .rotation = step.rotation,
                       .loads = loads ? loads.Rows(moe_layer_, 1).as<int32_t>() : nullptr,
                       .chosen = step.routes.Cols(moe_layer_ * rule_.top_k, rule_.top_k),
                       .routes = routes});
  return routes;
}

void Moe::Forward(const Step& step, Scratch scratch, View x, View out) const {
  const Routes routes = Route(step, scratch, x);
  View shared_out;
  if (shared_) {
    shared_out = scratch.Take(x.rows, x.cols);
    shared_->ForwardPartial(step, scratch, x, shared_out);
  }
  const auto apply_experts = [&](const Tokens& tokens, View results) {
    step.backend->Experts({.x = tokens.x,
                           .routes = tokens.routes,
                           .first_slot = first_slot_,
                           .total_slots = total_slots_,
                           .gate_up = gate_up_.weight(),
                           .down = down_.weight(),
                           .gate_up_lora = gate_up_.lora(step, tokens.adapters),
                           .down_lora = down_.lora(step, tokens.adapters),
                           .out = results});
  };
  step.exchange->Run(step.peers, {x, routes, step.adapters}, apply_experts, shared_out, out);
}

}  // namespace moiety
