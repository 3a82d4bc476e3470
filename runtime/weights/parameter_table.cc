#include "runtime/weights/parameter_table.h"

#include <absl/strings/match.h>
#include <absl/strings/str_replace.h>

#include <algorithm>
#include <charconv>

#include "core/names.h"
#include "core/text.h"
#include "kernels/arena.h"

namespace moiety {
namespace {

// Replaces the number in ".experts.12." with "{e}" and returns it; -1 if there is none.
int TakeExpert(std::string& name) {
  constexpr std::string_view kMarker = ".experts.";
  const size_t marker = name.find(kMarker);
  if (marker == std::string::npos) return -1;
  const char* digits = name.data() + marker + kMarker.size();
  int expert = -1;
  const auto [end, error] = std::from_chars(digits, name.data() + name.size(), expert);
  if (error != std::errc() || expert < 0 || *end != '.') return -1;
  name.replace(digits - name.data(), end - digits, "{e}");
  return expert;
}

std::string WithExpert(const std::string& name, int expert) {
  return absl::StrReplaceAll(name, {{"{e}", std::to_string(expert)}});
}

}  // namespace

std::string Parameter::NameOf(int expert) const { return WithExpert(name, expert); }

const Storage& ParameterTable::AddStorage(DType dtype, int64_t rows, int64_t cols, int moe_layer) {
  const int64_t count = moe_layer < 0 ? 1 : placement_.slots_per_rank();
  return storages_.emplace_back(Storage{{View::Dense(nullptr, dtype, count * rows, cols), count}, moe_layer});
}

int ParameterTable::Add(Parameter parameter) {
  const auto index = static_cast<int>(parameters_.size());
  parameters_.push_back(std::move(parameter));
  AddSpelling(index, parameters_.back().name);
  return index;
}

void ParameterTable::AddSpelling(int parameter, const std::string& name, bool tied) {
  const bool added = spellings_.emplace(name, Spelling{.parameters = {parameter}, .tied = tied}).second;
  MOIETY_CHECK(added, name, " is declared twice");
}

void ParameterTable::AddFusedSpelling(std::vector<int> parameters, const std::string& name) {
  const bool added = spellings_.emplace(name, Spelling{.parameters = std::move(parameters), .fused = true}).second;
  MOIETY_CHECK(added, name, " is declared twice");
}

const LoraTarget& ParameterTable::AddLoraTarget(LoraTarget target) {
  return (first_draft_parameter_ < 0 ? lora_targets_ : draft_targets_).emplace_back(std::move(target));
}

int64_t ParameterTable::bytes() const {
  int64_t total = 0;
  for (const Storage& storage : storages_) total += RoundUp(storage.weight.values.bytes(), Arena::kAlignment);
  return total;
}

Status ParameterTable::Allocate(Device& device) {
  StatusOr<Buffer> memory = device.Allocate(bytes(), MemoryTag::kWeights);
  if (!memory.ok()) {
    return WithContext(memory.status(),
                       absl::StrCat("the weights need ", BytesText(bytes()), " on each rank; use more ranks"));
  }
  memory_ = *std::move(memory);
  auto* next = static_cast<char*>(memory_.get());
  for (Storage& storage : storages_) {
    storage.weight.values.data = next;
    next += RoundUp(storage.weight.values.bytes(), Arena::kAlignment);
  }
  return OkStatus();
}

StatusOr<Resolution> ParameterTable::Resolve(const std::string& name, DType dtype, const Shape& shape) const {
  std::string plain = StripWrappers(name);
  while (absl::StrReplaceAll({{".base_layer.", "."}}, &plain) > 0) {
  }
  std::string key = plain;
  const int expert = TakeExpert(key);
  const auto found = absl::StrContains(plain, "{e}") ? spellings_.end() : spellings_.find(key);
  if (found == spellings_.end()) {
    for (const SkipRule& rule : skip_rules_) {
      if (plain.starts_with(rule.prefix) && plain.ends_with(rule.suffix))
        return Resolution{.skipped = rule.reason, .witness = rule.witness};
    }
    std::vector<std::string> known;
    known.reserve(spellings_.size());
    for (const auto& [spelling, unused] : spellings_) known.push_back(WithExpert(spelling, std::max(expert, 0)));
    std::ranges::sort(known);
    return Invalid("unknown tensor ", Quoted(name), ": the model's config has no place for it",
                   DidYouMean(plain, known));
  }

  const Spelling& spelling = found->second;
  const Parameter& first = parameters_[spelling.parameters.front()];
  if (expert >= first.experts)
    return Invalid("unknown tensor ", Quoted(name), ": the layer has ", first.experts, " experts");
  if (!IsPlainFloat(dtype)) {
    return Invalid("tensor ", Quoted(name), " has the type ", NameOf(dtype), "; weights must be BF16, F16, F32 or F64");
  }
  const auto parts = static_cast<int64_t>(spelling.parameters.size());
  const Shape expected =
      spelling.fused ? Shape{first.experts, parts * first.total_rows(), first.total_cols()} : first.shape;
  if (shape != expected) {
    return Invalid("tensor ", Quoted(name), " has the shape ", ShapeText(shape), ", but the model's config gives it ",
                   ShapeText(expected));
  }

  Resolution resolution{.tied = spelling.tied};
  const int64_t matrix = first.total_rows() * first.total_cols();
  for (int64_t i = 0; i < (spelling.fused ? first.experts * parts : 1); ++i) {
    const int piece_expert = spelling.fused ? static_cast<int>(i / parts) : std::max(expert, 0);
    resolution.pieces.push_back({spelling.parameters[i % parts], piece_expert, i * matrix});
  }
  return resolution;
}

std::vector<Region> ParameterTable::Regions(int index, int expert) const {
  const Parameter& parameter = parameters_[index];
  const Weight& weight = parameter.storage->weight;
  const auto live = [&](int64_t slot) {
    return weight.values.Rows(slot * weight.out() + parameter.storage_row, parameter.rows.size)
        .Cols(parameter.storage_col, parameter.cols.size);
  };
  if (parameter.storage->moe_layer < 0) return {{parameter.rows, parameter.cols, live(0), parameter.primary}};

  std::vector<Region> regions;
  const std::vector<int32_t>& slots = placement_.layers[parameter.storage->moe_layer];
  const int64_t first_slot = topology_.ep_rank() * weight.count;
  const int first_expert = parameter.slices > 0 ? parameter.first_expert : expert;
  for (int64_t local = 0; local < weight.count; ++local) {
    const int32_t held = slots[first_slot + local];
    const int slice = held - first_expert;
    if (slice < 0 || slice >= std::max(parameter.slices, 1)) continue;
    const bool first_replica = std::ranges::find(slots, held) - slots.begin() == first_slot + local;
    Region region{parameter.rows, parameter.cols, live(local), parameter.primary && first_replica};
    if (slice > 0 && parameter.sliced_by_rows) region.rows.begin += slice * (parameter.total_rows() / parameter.slices);
    if (slice > 0 && !parameter.sliced_by_rows)
      region.cols.begin += slice * (parameter.total_cols() / parameter.slices);
    regions.push_back(region);
  }
  return regions;
}

Coverage::Coverage(const ParameterTable& table) : table_(table) {
  for (const Parameter& parameter : table.parameters()) seen_.emplace_back(std::max(parameter.experts, 1), 0);
}

Status Coverage::Add(const std::string& name, const Resolution& resolution) {
  if (!resolution.witness.empty()) {
    needed_witnesses_.emplace(resolution.witness, name);
    if (StripWrappers(name) == resolution.witness) witnesses_.insert(resolution.witness);
  }
  const uint8_t mark = resolution.tied ? kTiedName : kOwnName;
  for (const Piece& piece : resolution.pieces) {
    uint8_t& seen = seen_[piece.parameter][piece.expert];
    if ((seen & mark) != 0) {
      return Invalid("tensor ", Quoted(name),
                     " is a duplicate: ", table_.parameters()[piece.parameter].NameOf(piece.expert),
                     " was given already");
    }
    seen |= mark;
  }
  return OkStatus();
}

Status Coverage::RequireAll() const {
  for (const auto& [witness, name] : needed_witnesses_) {
    if (witnesses_.contains(witness)) continue;
    return Invalid("unknown tensor ", Quoted(name), ": the model's config has no place for it, and without ",
                   Quoted(witness), " no rule skips it");
  }
  std::string first;
  int64_t missing = 0;
  for (size_t index = 0; index < seen_.size(); ++index) {
    for (size_t expert = 0; expert < seen_[index].size(); ++expert) {
      if (seen_[index][expert] != 0 || missing++ > 0) continue;
      const Parameter& parameter = table_.parameters()[index];
      first = Quoted(parameter.NameOf(static_cast<int>(expert)));
      if (!parameter.fused_name.empty())
        absl::StrAppend(&first, " (or all experts as ", Quoted(parameter.fused_name), ")");
    }
  }
  if (missing == 0) return OkStatus();
  return Invalid("missing tensor ", first, missing > 1 ? absl::StrCat(", and ", missing - 1, " more") : "");
}

}  // namespace moiety
