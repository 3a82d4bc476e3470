#include "runtime/models/drafting.h"

#include <algorithm>

#include "core/text.h"
#include "runtime/layers/streams_draft_head.h"

namespace moiety {
namespace {

std::string DraftPrefix(const ModelConfig& config) {
  return config.streams.mixed() ? "mtp.0." : absl::StrCat(config.names.layers, ".", config.layers.size(), ".");
}

}  // namespace

Status CheckDraftHead(const ModelConfig& config, const TensorSet* checkpoint) {
  constexpr const char* kNeed = "--num-speculative-tokens needs a multi-token prediction head, and ";
  if (!config.other_drafter.empty()) {
    return Invalid(kNeed, "this ", config.model_type, " has another kind of drafter, ", config.other_drafter);
  }
  if (config.draft_layers == 0) return Invalid(kNeed, "this ", config.model_type, " has none");
  const std::string witness = DraftPrefix(config) + "enorm.weight";
  const auto is_witness = [&](const HostTensor& tensor) {
    return ReleasedName(tensor.name, config.renames) == witness;
  };
  if (checkpoint == nullptr || std::ranges::any_of(checkpoint->tensors, is_witness)) return OkStatus();
  return Invalid(kNeed, "the checkpoint has no ", Quoted(witness),
                 "; transformers drops the head when it saves a model");
}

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

std::unique_ptr<DraftHead> DeclareDraftHead(Builder& builder, const Decoder& decoder) {
  const std::string prefix = DraftPrefix(builder.config());
  const int moe_layer = static_cast<int>(builder.table().placement().layers.size()) - 1;
  builder.table().BeginDraftHead(prefix);
  const auto make = builder.config().streams.mixed() ? MakeStreamsDraftHead : MakeLayerDraftHead;
  return make(builder, decoder.vocabulary(), prefix, moe_layer);
}

}  // namespace moiety
