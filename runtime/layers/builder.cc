#include "runtime/layers/builder.h"

#include <algorithm>
#include <cmath>

namespace moiety {
namespace {

constexpr float kDummyVectorSpread = 0.01F;

}  // namespace

LoraPart WholePart(std::string module, int64_t out, int64_t in) {
  return RowsPart(std::move(module), out, in, {0, out});
}

LoraPart RowsPart(std::string module, int64_t out, int64_t in, Range rows) {
  return {.modules = {std::move(module)}, .out = out, .in = in, .rows = rows, .cols = {0, in}};
}

LoraPart ColsPart(std::string module, int64_t out, int64_t in, Range cols) {
  return {.modules = {std::move(module)}, .out = out, .in = in, .rows = {0, out}, .cols = cols};
}

Range Builder::Scaled(const StatusOr<Range>& share, int64_t width) {
  status_.Update(share.status());
  const Range units = share.value_or(Range{0, 1});
  return {units.begin * width, units.size * width};
}

Range Builder::Share(int64_t count, int64_t width, const std::string& what) {
  return Scaled(topology().Share(count, what), width);
}

Range Builder::ShareOrRepeat(int64_t count, int64_t width, const std::string& what) {
  return Scaled(topology().ShareOrRepeat(count, what), width);
}

bool Builder::FirstHolder(int64_t share, int64_t total) const {
  const int64_t holders = std::max<int64_t>(1, share * topology().tp_size / total);
  return topology().dp_rank() == 0 && topology().tp_rank() % holders == 0;
}

int Builder::DeclareVector(const std::string& name, int64_t size, Range share, const Storage& storage, int64_t at,
                           float mean) {
  return table_.Add({.name = name,
                     .shape = {size},
                     .rows = {0, 1},
                     .cols = share,
                     .primary = FirstHolder(share.size, size),
                     .storage = &storage,
                     .storage_col = at,
                     .mean = mean,
                     .spread = kDummyVectorSpread});
}

const Storage& Builder::DeclareNorm(const std::string& module, int64_t size, Range share) {
  const Storage& storage = table_.AddStorage(dtype_, 1, share.size);
  DeclareVector(module + ".weight", size, share, storage, 0, 1);
  return storage;
}

const Storage& Builder::DeclareFloatVector(const std::string& name, int64_t size) {
  const Storage& storage = table_.AddStorage(DType::kF32, 1, size);
  DeclareVector(name, size, {0, size}, storage, 0, 0);
  return storage;
}

int Builder::DeclarePart(const WeightSpec& spec, const LoraPart& part, const Storage& storage, int64_t at) {
  const LoraTarget& target = spec.target;
  const bool spread_over_all = target.moe_layer >= 0 && topology().expert_parallel;
  Parameter parameter{.name = part.modules.front() + ".weight",
                      .fused_name = target.fused_parameters.empty() ? "" : target.fused_parameters.front(),
                      .shape = {part.out, part.in},
                      .experts = target.experts,
                      .rows = part.rows,
                      .cols = part.cols,
                      .primary = spread_over_all || FirstHolder(part.rows.size * part.cols.size, part.out * part.in),
                      .storage = &storage,
                      .storage_row = at,
                      .spread = spec.dummy_gain * std::sqrt(3.0F / static_cast<float>(part.in))};
  const int index = table_.Add(parameter);
  for (size_t i = 1; i < part.modules.size(); ++i) table_.AddSpelling(index, part.modules[i] + ".weight");

  if (target.shared_experts > 0) {
    parameter.name = part.shared_modules.front() + ".weight";
    parameter.fused_name.clear();
    parameter.experts = 0;
    parameter.slices = target.shared_experts;
    parameter.first_expert = target.experts;
    parameter.sliced_by_rows = target.parts.size() > 1;  // Gate and up; the intermediate axis is down's columns.
    parameter.shape[parameter.sliced_by_rows ? 0 : 1] *= parameter.slices;
    table_.Add(std::move(parameter));
  }
  return index;
}

DeclaredWeight Builder::DeclareWeight(WeightSpec spec) {
  const std::vector<LoraPart>& parts = spec.target.parts;
  int64_t rows = 0;
  for (const LoraPart& part : parts) rows += part.rows.size;
  DeclaredWeight declared{.weight = &table_.AddStorage(dtype_, rows, parts.front().cols.size, spec.target.moe_layer),
                          .bias = spec.bias ? &table_.AddStorage(dtype_, 1, rows) : nullptr};
  int64_t at = 0;
  for (const LoraPart& part : parts) {
    declared.parameters.push_back(DeclarePart(spec, part, *declared.weight, at));
    if (spec.bias) DeclareVector(part.modules.front() + ".bias", part.out, part.rows, *declared.bias, at, 0);
    at += part.rows.size;
  }
  for (const std::string& name : spec.target.fused_parameters) table_.AddFusedSpelling(declared.parameters, name);
  declared.target = &table_.AddLoraTarget(std::move(spec.target));
  return declared;
}

void Builder::NeedScratch(int64_t activations, int64_t words) {
  scratch_.activations = std::max(scratch_.activations, activations);
  scratch_.words = std::max(scratch_.words, words);
}

}  // namespace moiety
