#include "runtime/models/expert_placement.h"

#include <algorithm>

namespace moiety {
namespace {

constexpr int kMostRedundantExperts = 4096;

Status CheckPlacementFlags(const EngineOptions& options, const ModelConfig& config, const Topology& topology,
                           bool has_experts) {
  if (options.mix_placement && has_experts && config.moe.unsliced_shared_width > 0) {
    return Invalid("--mix-placement needs shared experts of the routed experts' shape, but this ", config.model_type,
                   config.moe.latent > 0 ? " routes a latent, while its shared MLP reads the hidden state"
                                         : " has a shared MLP whose width is no multiple of theirs");
  }
  if (options.mix_placement && (!has_experts || config.moe.shared_experts == 0)) {
    return Invalid("--mix-placement needs a model with shared experts, and this ", config.model_type, " has none");
  }
  if (options.num_redundant_experts < 0 || options.num_redundant_experts > kMostRedundantExperts) {
    return Invalid("--num-redundant-experts must be from 0 to ", kMostRedundantExperts);
  }
  if (options.num_redundant_experts > 0 || !options.expert_map.empty()) {
    const char* flag = options.expert_map.empty() ? "--num-redundant-experts" : "--expert-map";
    if (!has_experts) return Invalid(flag, " needs a model with experts");
    if (!topology.expert_parallel) return Invalid(flag, " needs --enable-expert-parallel");
  }
  return OkStatus();
}

// Adds a layer for the draft head. An expert map may leave that layer out, and its experts are then placed in order.
StatusOr<Placement> PlacementWithDraftHead(const PlacementShape& shape, const std::string& expert_map) {
  PlacementShape with_head = shape;
  with_head.moe_layers.push_back(true);
  StatusOr<Placement> whole = InitialPlacement(with_head, expert_map);
  if (whole.ok()) return whole;
  StatusOr<Placement> placement = InitialPlacement(shape, expert_map);
  if (placement.status() == whole.status()) return whole;
  if (!placement.ok()) {
    return Invalid(placement.status().message(),
                   "; or, if it is to include the draft head's layer: ", whole.status().message());
  }
  ASSIGN_OR_RETURN(const Placement in_order, InitialPlacement(shape, ""));
  placement->layers.push_back(in_order.layers.back());
  return placement;
}

}  // namespace

StatusOr<Placement> PlaceExperts(const EngineOptions& options, const ModelConfig& config, const Topology& topology,
                                 bool shared_pool) {
  const bool has_experts = std::ranges::any_of(config.layers, &LayerConfig::has_experts);
  RETURN_IF_ERROR(CheckPlacementFlags(options, config, topology, has_experts));
  if (!has_experts) return Placement{};

  PlacementShape shape{.shared_experts = options.mix_placement ? config.moe.shared_experts : 0,
                       .ranks = topology.ep_size(),
                       .shared_pool = shared_pool};
  shape.experts = config.moe.experts + shape.shared_experts;
  shape.slots = static_cast<int>(RoundUp(shape.experts - shape.pooled() + options.num_redundant_experts, shape.ranks)) +
                shape.pooled() * shape.ranks;
  for (const LayerConfig& layer : config.layers) shape.moe_layers.push_back(layer.has_experts());
  return (options.num_speculative_tokens > 0 ? PlacementWithDraftHead : InitialPlacement)(shape, options.expert_map);
}

}  // namespace moiety
