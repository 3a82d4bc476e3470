#include "runtime/weights/parameter_table.h"

#include <absl/strings/str_replace.h>

#include <algorithm>

#include "core/text.h"
#include "kernels/arena.h"
#include "kernels/twelve_bits.h"

namespace moiety {
namespace {

int64_t AlignedBytes(View view) { return RoundUp(view.bytes(), Arena::kAlignment); }

int64_t PlainBytes(const Storage& storage) {
  return AlignedBytes(storage.weight.values) + AlignedBytes(storage.weight.scales);
}

// Appends the regions of the scales that belong to a region of codes, which starts in row `live_row` of its storage.
void AppendScaleRegions(const Parameter& parameter, const Region& codes, int64_t live_row,
                        std::vector<Region>& regions) {
  const Weight& weight = parameter.storage->weight;
  const View live = weight.Rows(live_row, codes.rows.size).scales;
  if (HasFourBits(weight.format())) {
    const int64_t group_cols = CodeCols(weight.format(), GroupSize(weight.format()));
    const Range groups = {codes.cols.begin / group_cols, codes.cols.size / group_cols};
    regions.push_back({codes.rows, groups, live.Cols(0, groups.size), codes.primary});
    return;
  }
  // Several ranks may hold parts of one block. The one with the block's first element has the primary region.
  const Range cols = {codes.cols.begin / kFp8Group, live.cols};
  const bool primary = codes.primary && codes.cols.begin % kFp8Group == 0;
  const int block_rows = parameter.block_rows;
  const int64_t run = weight.scale_rows == block_rows ? live.rows : 1;
  for (int64_t i = 0; i < live.rows; i += run) {
    const int64_t row = codes.rows.begin + i * weight.scale_rows;
    regions.push_back({{row / block_rows, run}, cols, live.Rows(i, run), primary && row % block_rows == 0});
  }
}

void AddOtherSpellings(std::vector<std::string>& names, const Renames& renames) {
  for (size_t i = 0, count = names.size(); i < count; ++i) {
    for (std::string& other : SpellingsOf(names[i], renames)) {
      if (std::ranges::count(names, other) == 0) names.push_back(std::move(other));
    }
  }
}

}  // namespace

std::string Parameter::NameOf(int expert) const { return absl::StrReplaceAll(name, {{"{e}", std::to_string(expert)}}); }

int ParameterTable::Add(Parameter parameter) {
  const auto index = static_cast<int>(parameters_.size());
  parameters_.push_back(std::move(parameter));
  AddSpelling(index, parameters_.back().name);
  return index;
}

int ParameterTable::AddScales(int codes, std::string name, std::string fused_name) {
  Parameter& packed = parameters_[codes];
  packed.partner = static_cast<int>(parameters_.size());
  const int64_t groups = CeilDiv(packed.total_inputs(), GroupSize(packed.format()));
  return Add({.name = std::move(name),
              .fused_name = std::move(fused_name),
              .shape = {CeilDiv(packed.total_rows(), packed.block_rows), groups},
              .experts = packed.experts,
              .storage = packed.storage,
              .role = Role::kScales,
              .partner = codes,
              .block_rows = packed.block_rows});
}

// Registering a name twice for the same parameters is allowed, since a family's renames may cover a listed spelling.
void ParameterTable::Register(const std::string& name, Spelling spelling) {
  const std::vector<int> parameters = spelling.parameters;
  const auto place = spellings_.emplace(Renamed(name, renames_), std::move(spelling)).first;
  MOIETY_CHECK(place->second.parameters == parameters, name, " is declared twice");
}

void ParameterTable::AddSpelling(int parameter, const std::string& name, bool tied) {
  Register(name, {.parameters = {parameter}, .tied = tied});
}

void ParameterTable::AddFusedSpelling(std::vector<int> parameters, const std::string& name, Stacking stacking) {
  Register(name, {.parameters = std::move(parameters), .fused = true, .stacking = stacking});
}

const LoraTarget& ParameterTable::AddLoraTarget(LoraTarget target) {
  for (MatrixShard& part : target.base.parts) {
    AddOtherSpellings(part.modules, renames_);
    AddOtherSpellings(part.shared_modules, renames_);
  }
  AddOtherSpellings(target.fused_modules, renames_);
  AddOtherSpellings(target.base.fused_parameters, renames_);
  AddOtherSpellings(target.companions, renames_);
  return (first_draft_parameter_ < 0 ? lora_targets_ : draft_targets_).emplace_back(std::move(target));
}

void ParameterTable::AddUnadaptedPart(const UnadaptedPart& part) {
  for (std::string& spelling : SpellingsOf(part.prefix, renames_))
    unadapted_parts_.push_back({std::move(spelling), part.description});
}

bool ParameterTable::InTwelveBits(const Storage& storage) const {
  const Weight& weight = storage.weight;
  return compresses_ && storage.compressible && weight.values.dtype == DType::kBF16 && weight.count > 0 &&
         FitsTwelveBits(weight.out(), weight.in());
}

int64_t ParameterTable::bytes() const {
  int64_t total = 0;
  for (const Storage& storage : storages_) {
    const View& values = storage.weight.values;
    total += InTwelveBits(storage) ? TwelveBitBytes(values.rows, values.cols) : PlainBytes(storage);
  }
  return total;
}

void ParameterTable::BeginDraftHead(const std::string& prefix) {
  first_draft_parameter_ = static_cast<int>(parameters_.size());
  std::erase_if(skip_rules_,
                [&](const SkipRule& rule) { return rule.suffix.empty() && prefix.starts_with(rule.prefix); });
}

Status ParameterTable::Allocate(Device& device) {
  const auto keep = [&](const StatusOr<Buffer>& memory) -> StatusOr<void*> {
    if (memory.ok()) return memory_.emplace_back(*memory).get();
    return WithContext(memory.status(),
                       absl::StrCat("the weights need ", BytesText(bytes()), " on each rank; use more ranks"));
  };
  int64_t plain_bytes = 0;
  for (const Storage& storage : storages_) plain_bytes += InTwelveBits(storage) ? 0 : PlainBytes(storage);
  ASSIGN_OR_RETURN(void* const plain, keep(device.Allocate(plain_bytes, MemoryTag::kWeights)));
  auto* next = static_cast<char*>(plain);
  for (Storage& storage : storages_) {
    Weight& weight = storage.weight;
    if (InTwelveBits(storage)) {
      ASSIGN_OR_RETURN(weight.values.data, keep(device.AllocateTwelveBits(weight.values.rows, weight.values.cols)));
      continue;
    }
    weight.values.data = next;
    next += AlignedBytes(weight.values);
    if (weight.packed()) weight.scales.data = next;
    next += AlignedBytes(weight.scales);
  }
  return OkStatus();
}

std::vector<Region> ParameterTable::Regions(int index, int expert) const {
  const bool scales = parameters_[index].role == Role::kScales;
  const Parameter& parameter = parameters_[scales ? parameters_[index].partner : index];
  const Storage& storage = *parameter.storage;
  const Weight& weight = storage.weight;
  std::vector<Region> regions;
  // `down` and `across` count from the parameter's place in the storage's first matrix.
  const auto append = [&](int64_t down, int64_t across, Range rows, Range cols, bool primary) {
    const int64_t row = parameter.storage_row + down;
    const View live = weight.values.Rows(row, rows.size).Cols(parameter.storage_col + across, cols.size);
    const Region region{rows, cols, live, primary};
    if (scales) return AppendScaleRegions(parameter, region, row, regions);
    regions.push_back(region);
  };
  if (storage.moe_layer < 0) {
    if (parameter.bands.empty()) append(0, 0, parameter.rows, parameter.cols, parameter.primary);
    int64_t before = 0;
    for (const Range band : parameter.bands) {
      if (parameter.shape.size() == 1) {
        append(0, before, parameter.rows, band, parameter.primary);
      } else {
        append(before, 0, band, parameter.cols, parameter.primary);
      }
      before += band.size;
    }
    return regions;
  }

  const std::vector<int32_t>& slots = placement_.layers[storage.moe_layer];
  const int64_t first_slot = topology_.ep_rank() * placement_.slots_per_rank() + storage.first_slot;
  const int first_expert = parameter.slices > 0 ? parameter.first_expert : expert;
  for (int64_t local = 0; local < weight.count; ++local) {
    const int32_t held = slots[first_slot + local];
    const int slice = held - first_expert;
    if (slice < 0 || slice >= std::max(parameter.slices, 1)) continue;
    const bool first_replica = std::ranges::find(slots, held) - slots.begin() == first_slot + local;
    Range rows = parameter.rows;
    Range cols = parameter.cols;
    if (slice > 0 && parameter.sliced_by_rows) rows.begin += slice * (parameter.total_rows() / parameter.slices);
    if (slice > 0 && !parameter.sliced_by_rows) cols.begin += slice * (parameter.total_cols() / parameter.slices);
    append(local * weight.out(), 0, rows, cols, parameter.primary && first_replica);
  }
  return regions;
}

}  // namespace moiety
