#include "runtime/layers/moe.h"

#include <utility>

namespace moiety {

Moe::Moe(Builder& builder, const std::string& prefix, const MoeLayerConfig& layer, int moe_layer)
    : moe_layer_(moe_layer), rule_(builder.config().moe.rule), activation_(builder.config().moe.activation) {
  const MoeConfig& config = builder.config().moe;
  const int hidden = builder.config().hidden;
  const Placement& placement = builder.table().placement();
  mixed_in_ = placement.experts - config.experts;
  first_expert_slot_ = builder.topology().ep_rank() * placement.slots_per_rank();
  total_expert_slots_ = placement.slots;
  adds_down_bias_ = builder.topology().expert_parallel || builder.topology().tp_rank() == 0;
  DeclareRouter(builder, prefix, layer);
  DeclareExperts(builder, prefix);
  if (config.shared_width() > 0 && mixed_in_ == 0) {
    shared_.emplace(builder, MlpSpec{.module = prefix + config.names.shared,
                                     .width = config.shared_width(),
                                     .activation = activation_,
                                     .names = config.names,
                                     .gated = config.gated});
  }
  if (!config.names.shared_gate.empty()) {
    shared_gate_.emplace(builder,
                         WeightSpec{.weight = {.parts = {WholePart(prefix + config.names.shared_gate, 1, hidden)}},
                                    .never_packed = true});
  }
  if (config.latent > 0) DeclareLatent(builder, prefix);
  builder.NeedScratch((shared_ ? hidden + shared_->scratch_per_row() : 0) + 2 * config.latent,
                      config.experts + 2 * (rule_.top_k + mixed_in_) + (shared_gate_ ? 1 : 0));
}

void Moe::DeclareLatent(Builder& builder, const std::string& prefix) {
  const MoeConfig& config = builder.config().moe;
  const int hidden = builder.config().hidden;
  into_latent_.emplace(
      builder, WeightSpec{.weight = {.parts = {WholePart(prefix + config.names.into_latent, config.latent, hidden)}}});
  latent_share_ = builder.ShareOfWidth(config.latent, /*routed=*/false, "moe_latent_size");
  const MatrixShard back = ColsPart(prefix + config.names.from_latent, hidden, config.latent, latent_share_);
  from_latent_.emplace(builder, WeightSpec{.weight = {ShardAxis::kInputs, {back}}});
}

void Moe::DeclareRouter(Builder& builder, const std::string& prefix, const MoeLayerConfig& layer) {
  const MoeConfig& config = builder.config().moe;
  MatrixShard router = WholePart("", config.experts, builder.config().hidden);
  router.modules.clear();
  for (const std::string& name : config.names.router) router.modules.push_back(prefix + name);
  const std::string module = router.modules.front();
  std::vector<std::string> companions;
  const auto companion = [&](const std::string& leaf) { return companions.emplace_back(module + "." + leaf); };
  if (config.router_bias) router_bias_ = &builder.DeclareBias(companion("bias"), config.experts);
  if (!layer.token_table.empty()) {
    token_experts_ =
        &builder.DeclareIndexTable(companion(layer.token_table), builder.config().vocab, rule_.top_k, config.experts);
  } else if (config.correction_bias) {
    const std::string& holder = config.names.correction_bias_module;
    const std::string& leaf = config.names.correction_bias;
    const std::string name = holder.empty() ? companion(leaf) : absl::StrCat(prefix, holder, ".", leaf);
    correction_bias_ = &builder.DeclareFloatVector(name, config.experts);
  }
  router_ = Linear(
      builder, {.weight = {.parts = {std::move(router)}}, .replaceable = true, .companions = std::move(companions)});
}

void Moe::DeclareExperts(Builder& builder, const std::string& prefix) {
  const MoeConfig& config = builder.config().moe;
  const MoeNames& names = config.names;
  const int hidden = builder.config().expert_inputs();
  const bool whole = builder.topology().expert_parallel;
  const Range mine = whole ? Range{0, config.width}
                           : builder.ShareOfWidth(config.width, /*routed=*/true,
                                                  "without --enable-expert-parallel, an expert's intermediate size");

  const auto named = [&](MatrixShard part, const std::vector<std::string>& leaves) {
    if (mixed_in_ > 0) part.shared_modules = PathsWithin(prefix + names.shared, leaves);
    part.modules.clear();
    for (const std::string& experts : names.experts) {
      for (const std::string& leaf : leaves) part.modules.push_back(absl::StrCat(prefix, experts, ".{e}.", leaf));
    }
    return part;
  };
  const auto declare = [&](ShardAxis axis, std::vector<MatrixShard> parts, const std::string& fused,
                           const std::string& stacked) {
    WeightSpec spec{.weight = {.axis = whole ? ShardAxis::kNone : axis,
                               .parts = std::move(parts),
                               .moe_layer = moe_layer_,
                               .experts = config.experts,
                               .shared_experts = mixed_in_,
                               .interleaved = config.interleaved,
                               .ungated = !config.gated && axis == ShardAxis::kOutputs},
                    .purpose = axis == ShardAxis::kInputs ? Purpose::kOutputProjection : Purpose::kProjection,
                    .bias = config.expert_bias};
    // Where even the released checkpoints hold all experts in one tensor, no trainer has a module for each.
    spec.trainer_may_lack = config.interleaved || !stacked.empty();
    if (mixed_in_ > 0 && spec.weight.parts.size() > 1) spec.fused_modules = PathsWithin(prefix + names.shared, {fused});
    if (!stacked.empty()) spec.weight.fused_parameters.push_back(prefix + stacked);
    for (const std::string& experts : names.experts)
      spec.weight.fused_parameters.push_back(absl::StrCat(prefix, experts, ".", fused));
    return Linear(builder, std::move(spec));
  };
  const MatrixShard inward = RowsPart("", config.width, hidden, mine);
  std::vector<MatrixShard> gate_up = {named(inward, names.up)};
  if (config.gated) gate_up.insert(gate_up.begin(), named(inward, names.gate));
  gate_up_ = declare(ShardAxis::kOutputs, std::move(gate_up), config.gated ? "gate_up_proj" : "up_proj",
                     names.stacked_gate_up);
  down_ = declare(ShardAxis::kInputs, {named(ColsPart("", hidden, config.width, mine), names.down)}, "down_proj",
                  names.stacked_down);
}

Routes Moe::Route(const Step& step, Scratch& scratch, const NormArgs* norm, View x) const {
  const int routes_per_row = rule_.top_k + mixed_in_;
  const View logits = scratch.Take(x.rows, router_.weight().out(), DType::kF32);
  const Routes routes = {scratch.Take(x.rows, routes_per_row, DType::kI32),
                         scratch.Take(x.rows, routes_per_row, DType::kF32)};
  // The routing kernel computes logits itself, unless adapters change them. The first operation takes the norm.
  const auto weight_to_apply = [&](const Linear& linear, View out) {
    if (!linear.lora(step, step.adapters)) return linear.weight();
    linear.Forward(step, x, out, std::exchange(norm, nullptr));
    return Weight{};
  };
  const View gate_logits = shared_gate_ && mixed_in_ > 0 ? scratch.Take(x.rows, 1, DType::kF32) : View{};
  const View loads = step.expert_tables->loads();
  step.backend->Route({.x = x,
                       .weight = weight_to_apply(router_, logits),
                       .logits = logits,
                       .logit_bias = ValuesIfAny(router_bias_),
                       .bias = ValuesIfAny(correction_bias_),
                       .rule = rule_,
                       .token_experts = ValuesIfAny(token_experts_),
                       .tokens = step.tokens.as<int32_t>(),
                       .appended = mixed_in_,
                       .gate_weight = gate_logits ? weight_to_apply(*shared_gate_, gate_logits) : Weight{},
                       .gate_logits = gate_logits,
                       .sequences = step.attention.sequences,
                       .replicas = step.expert_tables->replicas(moe_layer_),
                       .senders = mixed_in_ > 0 ? step.exchange->Senders(step.chunks) : RowSenders{},
                       .rotation = step.rotation,
                       .loads = loads ? loads.Rows(moe_layer_, 1).as<int32_t>() : nullptr,
                       .chosen = step.routes.Cols(moe_layer_ * rule_.top_k, rule_.top_k),
                       .routes = routes,
                       .norm = norm});
  return routes;
}

void Moe::ApplyExperts(const Step& step, const ExpertWork& work) const {
  const Tokens& tokens = work.tokens;
  const Storage* pool = gate_up_.pool();
  const auto lora_from = [&](const Linear& linear, int64_t local_expert_slot) {
    LoraArgs lora = linear.lora(step, tokens.adapters);
    if (!lora || pool == nullptr) return lora;
    lora.table += local_expert_slot * lora.parts;
    lora.matrices = pool->first_slot + static_cast<int>(pool->weight.count);
    return lora;
  };
  ExpertsArgs args = {.x = tokens.x,
                      .routes = tokens.routes,
                      .first_slot = first_expert_slot_,
                      .total_slots = total_expert_slots_,
                      .gate_up = gate_up_.weight(),
                      .down = down_.weight(),
                      .gate_up_bias = gate_up_.bias(),
                      .down_bias = adds_down_bias_ ? down_.bias() : View{},
                      .activation = activation_,
                      .gate_up_lora = lora_from(gate_up_, 0),
                      .down_lora = lora_from(down_, 0),
                      .out = work.out,
                      .routed_only = work.routed_only && pool == nullptr,  // A second call adds to every row.
                      .each_route = work.each_route};
  step.backend->Experts(args);
  if (pool == nullptr) return;

  // Mixed-in shared experts whose format differs from the routed experts' fill the last expert slots of each rank, and
  // run in a second call.
  args.first_slot += pool->first_slot;
  args.gate_up = pool->weight;
  args.down = down_.pool()->weight;
  args.gate_up_bias = args.down_bias = {};
  args.gate_up_lora = lora_from(gate_up_, pool->first_slot);
  args.down_lora = lora_from(down_, pool->first_slot);
  args.accumulate = args.routed_only = true;
  step.backend->Experts(args);
}

void Moe::Forward(const Step& step, Scratch scratch, const NormArgs* norm, View x, View out) const {
  const Routes routes = Route(step, scratch, norm, x);
  const View inputs = into_latent_ ? into_latent_->Forward(step, scratch, x) : x;
  const ExchangeHandle handle =
      step.exchange->Dispatch(step.chunks, {inputs, routes, step.adapters}, /*overlaps=*/shared_.has_value());
  View shared_out;
  if (shared_) {
    shared_out = scratch.Take(x.rows, x.cols);
    shared_->ForwardPartial(step, scratch, /*norm=*/nullptr, x, shared_out);
  }
  if (shared_ && shared_gate_) {
    const View logits = scratch.Take(x.rows, 1, DType::kF32);
    shared_gate_->Forward(step, x, logits);
    step.backend->Gate(logits, shared_out);
  }
  const auto run_experts = [&](const ExpertWork& work) { ApplyExperts(step, work); };
  if (!into_latent_) return step.exchange->Combine(handle, run_experts, shared_out, out);

  const View routed = scratch.Take(x.rows, inputs.cols);
  step.exchange->Combine(handle, run_experts, {}, routed);
  from_latent_->Forward(step, routed.Cols(latent_share_.begin, latent_share_.size), out);
  step.backend->Add(shared_out, out);
  step.group->Sum(out);
}

}  // namespace moiety
