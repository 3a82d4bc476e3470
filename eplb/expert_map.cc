#include "eplb/expert_map.h"

#include <algorithm>
#include <cmath>
#include <cstddef>

#include "core/files.h"
#include "core/json.h"
#include "core/text.h"

namespace moiety {
namespace {

using Slots = std::vector<int32_t>;

// The list under `key` in `object`, or null if there is none.
const Json* FindList(const Json& object, const char* key) {
  const auto found = object.find(key);
  return found != object.end() && found->is_array() ? &*found : nullptr;
}

Status AppendExperts(const Json& ids, const PlacementShape& shape, Slots& slots) {
  for (const Json& id : ids) {
    const double value = id.is_number() ? id.get<double>() : -1;
    if (value < 0 || value >= shape.experts || value != std::floor(value)) {
      return Invalid("expert slot ", slots.size(), " holds ", id.is_number() ? id.dump() : Quoted(id.dump()),
                     ", but the experts are numbered 0 to ", shape.experts - 1,
                     value >= shape.experts ? "; a map with shared experts needs --mix-placement" : "");
    }
    slots.push_back(static_cast<int32_t>(value));
  }
  return OkStatus();
}

Status CheckLayer(const Slots& slots, const PlacementShape& shape) {
  if (std::ssize(slots) != shape.slots) {
    return Invalid("it has ", slots.size(), " expert slots, not ", shape.slots,
                   "; plan again with that many, or change --num-redundant-experts (--slots of moiety plan)");
  }
  const int per_rank = shape.slots / shape.ranks;
  const int first_pooled = shape.experts - shape.pooled();
  for (int slot = 0; slot < shape.slots; ++slot) {
    const int in_pool = slot % per_rank - (per_rank - shape.pooled());
    if (in_pool < 0 ? slots[slot] < first_pooled : slots[slot] == first_pooled + in_pool) continue;
    return Invalid("expert slot ", slot, " holds expert ", slots[slot],
                   ", but the shared experts are stored in another ",
                   "format than the routed ones, so they take the last ", shape.pooled(),
                   " expert slots of every rank, in order; plan with --shared-pool");
  }
  std::vector<bool> held(shape.experts);
  for (const int32_t expert : slots) held[expert] = true;
  const auto lost = std::find(held.begin(), held.end(), false) - held.begin();
  if (lost == shape.experts) return OkStatus();
  const bool shared = lost >= shape.experts - shape.shared_experts;
  return Invalid("no expert slot holds expert ", lost, shared ? ", a shared one that --mix-placement places too" : "");
}

// Entries are read by their position in the list. An entry whose id says otherwise is refused, since its writer meant
// another order.
Status CheckId(const Json& entry, const char* key, int position) {
  const auto id = entry.find(key);
  if (id == entry.end() || *id == position) return OkStatus();
  return Invalid("\"", key, "\" is ", Quoted(id->dump()), " at position ", position, "; list them in order from 0");
}

StatusOr<Slots> ParseAscendLayer(const Json& layer, const PlacementShape& shape) {
  const Json* devices = FindList(layer, "device_list");
  if (devices == nullptr) return Invalid("it has no \"device_list\"");
  if (std::ssize(*devices) != shape.ranks) {
    return Invalid("it lists ", devices->size(), " devices, but experts are spread over ", shape.ranks, " ranks");
  }
  Slots slots;
  for (int rank = 0; rank < shape.ranks; ++rank) {
    const Json* ids = FindList((*devices)[rank], "device_expert");
    if (ids == nullptr) return Invalid("device ", rank, " has no \"device_expert\"");
    if (slots.size() != rank * ids->size()) {
      return Invalid("device ", rank, " has ", ids->size(), " expert slots, but device 0 has ", slots.size() / rank);
    }
    RETURN_IF_ERROR(CheckId((*devices)[rank], "device_id", rank));
    RETURN_IF_ERROR(AppendExperts(*ids, shape, slots));
  }
  return slots;
}

StatusOr<Slots> ParseSglangLayer(const Json& layer, const PlacementShape& shape) {
  if (!layer.is_array()) return Invalid("it is not a list of experts");
  Slots slots;
  RETURN_IF_ERROR(AppendExperts(layer, shape, slots));
  return slots;
}

// Whether `row` is what SGLang writes for a dense layer: expert slot s holds expert s mod `experts`.
bool IsDenseLayerRow(const Json& row, int experts) {
  if (!row.is_array()) return false;
  for (int slot = 0; slot < std::ssize(row); ++slot) {
    if (row[slot] != slot % experts) return false;
  }
  return true;
}

// Which rows of the file are MoE layers. SGLang lists the dense ones too.
StatusOr<std::vector<bool>> MoeRows(const Json& rows, bool sglang, const PlacementShape& shape) {
  const auto wanted = std::count(shape.moe_layers.begin(), shape.moe_layers.end(), true);
  const auto extra = std::ssize(rows) - wanted;
  if (sglang && rows.size() == shape.moe_layers.size()) return shape.moe_layers;
  // A loads CSV does not say which layers are dense. In that case, extra rows at the front that look like dense layers'
  // are taken to be so.
  const bool dense_first = sglang && extra > 0 && wanted == std::ssize(shape.moe_layers) &&
                           std::all_of(rows.begin(), rows.begin() + extra,
                                       [&](const Json& row) { return IsDenseLayerRow(row, shape.experts); });
  if (extra != 0 && !dense_first) return Invalid("it has ", rows.size(), " layers, but ", wanted, " have experts");
  std::vector<bool> moe(rows.size(), true);
  std::fill_n(moe.begin(), extra, false);
  return moe;
}

}  // namespace

StatusOr<Placement> ParseExpertMap(std::string_view text, const PlacementShape& shape) {
  if (shape.experts == 0) return Invalid("the model has no experts to place");
  ASSIGN_OR_RETURN(const Json json, ParseJson(text));
  const Json* ascend = FindList(json, "layer_list");
  const Json* rows = ascend != nullptr ? ascend : FindList(json, "physical_to_logical_map");
  if (rows == nullptr) {
    return Invalid("an expert map has a list \"layer_list\" or \"physical_to_logical_map\"",
                   json.contains("logical_count") ? "; these are loads, which moiety plan turns into a map" : "");
  }
  ASSIGN_OR_RETURN(const std::vector<bool> moe, MoeRows(*rows, ascend == nullptr, shape));
  Placement placement{.experts = shape.experts, .slots = shape.slots, .ranks = shape.ranks, .pooled = shape.pooled()};
  for (size_t row = 0; row < moe.size(); ++row) {
    if (!moe[row]) continue;
    const Json& layer = (*rows)[row];
    StatusOr<Slots> slots = ascend != nullptr ? ParseAscendLayer(layer, shape) : ParseSglangLayer(layer, shape);
    const Status status = slots.ok() ? CheckLayer(*slots, shape) : slots.status();
    RETURN_IF_ERROR(WithContext(status, absl::StrCat("layer ", row)));
    placement.layers.push_back(*std::move(slots));
  }
  return placement;
}

StatusOr<Placement> ReadExpertMap(const std::string& path, const PlacementShape& shape) {
  ASSIGN_OR_RETURN(const std::string text, ReadFile(path));
  StatusOr<Placement> placement = ParseExpertMap(text, shape);
  if (!placement.ok()) return WithContext(placement.status(), absl::StrCat("expert map ", Quoted(path)));
  return placement;
}

std::string FormatExpertMap(const Placement& placement) {
  const int per_rank = placement.slots_per_rank();
  using OrderedJson = nlohmann::ordered_json;  // Keeps the keys in the order of vllm-ascend's own files.
  OrderedJson layers = OrderedJson::array();
  for (const Slots& slots : placement.layers) {
    OrderedJson devices = OrderedJson::array();
    for (int rank = 0; rank < placement.ranks; ++rank) {
      const auto first = slots.begin() + std::ptrdiff_t{rank} * per_rank;
      devices.push_back({{"device_id", rank}, {"device_expert", Slots(first, first + per_rank)}});
    }
    layers.push_back({{"layer_id", layers.size()}, {"device_count", placement.ranks}, {"device_list", devices}});
  }
  return OrderedJson{{"moe_layer_count", layers.size()}, {"layer_list", layers}}.dump() + "\n";
}

}  // namespace moiety
