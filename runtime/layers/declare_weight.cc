// Builder::DeclareWeight: a weight's format, its storage, and every name that its values, scales and biases come by.
#include <algorithm>
#include <cmath>
#include <numeric>

#include "core/text.h"
#include "runtime/layers/builder.h"
#include "runtime/weights/formats.h"

namespace moiety {
namespace {

constexpr const char* kScaleLeaves[] = {".weight_scale_inv", ".scale", ".weight_scale"};

const std::vector<std::string>& ModulesOf(const MatrixShard& part, bool shared) {
  return shared ? part.shared_modules : part.modules;
}

int64_t RowsBefore(const LoraTarget& target, size_t part) {
  int64_t rows = 0;
  for (size_t i = 0; i < part; ++i) rows += target.parts[i].rows.size;
  return rows;
}

// The most rows that can share stored FP8 scales: every share, part, slice, group and expert begins at a multiple.
int SharingRows(const LoraTarget& target) {
  int64_t rows = kFp8Group;
  for (size_t i = 0; i < target.parts.size(); ++i) {
    rows = std::gcd(rows, std::gcd(target.parts[i].rows.begin, RowsBefore(target, i)));
    if (target.shared_experts > 1) rows = std::gcd(rows, target.parts[i].out);
  }
  if (target.groups > 1) rows = std::gcd(rows, target.parts.front().rows.size / target.groups);
  if (target.moe_layer >= 0) rows = std::gcd(rows, RowsBefore(target, target.parts.size()));
  return static_cast<int>(rows);
}

// The released tensor that holds a matrix for all experts, or "".
std::string StackName(const LoraTarget& target, const char* if_interleaved, const char* otherwise) {
  if (target.fused_parameters.empty()) return "";
  return target.fused_parameters.front() + (target.interleaved ? if_interleaved : otherwise);
}

}  // namespace

WeightFormat Builder::ChooseFormat(const WeightSpec& spec, bool shared) {
  const LoraTarget& target = spec.target;
  if (spec.plain || target.replaceable) return WeightFormat::kPlain;
  const bool routed = target.moe_layer >= 0 && !shared;
  const auto format_of = [&](const MatrixShard& part) {
    return formats_.Of(ModulesOf(part, shared), routed ? target.fused_parameters : std::vector<std::string>(), routed);
  };
  const WeightFormat format = format_of(target.parts.front());
  const std::string first = Quoted(ModulesOf(target.parts.front(), shared).front());
  for (const MatrixShard& part : target.parts) {
    if (format_of(part) == format) continue;
    status_.Update(Invalid(first, " is ", NameOf(format), " and ", Quoted(ModulesOf(part, shared).front()), " is ",
                           NameOf(format_of(part)), ", but they run as one matrix; store them in one format"));
  }
  if (format == WeightFormat::kMxfp4 && !routed) {
    status_.Update(Invalid(first, " is stored as integers, but only routed experts may be; ", kSupportedQuantisation));
  }
  return format;
}

// A share's scales begin with its first column, so it begins a block or lies within one.
void Builder::CheckColumnCut(const std::string& module, WeightFormat format, int64_t in, Range cols) {
  const int group = GroupSize(format);
  if (format == WeightFormat::kMxfp4 && in % group != 0) {
    status_.Update(Invalid(Quoted(module), " has ", in, " inputs, but MXFP4 needs a multiple of ", group));
  }
  const bool within_one = format == WeightFormat::kFp8 && cols.begin / group == (cols.end() - 1) / group;
  if (cols.begin % group == 0 || within_one) return;
  status_.Update(Invalid(Quoted(module), " would be cut at input ", cols.begin, ", inside a block of ", group,
                         " that shares a scale; change --tensor-parallel-size",
                         table_.placement().experts > config_.moe.experts ? ", or leave out --mix-placement" : ""));
}

const Storage& Builder::StoreMatrices(const LoraTarget& target, WeightFormat format, Range slots) {
  const int64_t rows = slots.size * RowsBefore(target, target.parts.size());
  const int64_t in = target.parts.front().cols.size;
  Weight weight{.values = View::Dense(nullptr, dtype_, rows, in), .count = slots.size, .factor_type = dtype_};
  if (format != WeightFormat::kPlain) {
    weight.values = View::Dense(nullptr, CodeType(format), rows, CodeCols(format, in));
    weight.scale_rows = format == WeightFormat::kFp8 ? SharingRows(target) : 1;
    weight.scales = View::Dense(nullptr, ScaleType(format), CeilDiv(rows, weight.scale_rows), ScaleCols(format, in));
  }
  return table_.AddStorage({weight, target.moe_layer, static_cast<int>(slots.begin)});
}

int Builder::DeclarePart(const WeightSpec& spec, size_t index, const Storage& storage, bool shared) {
  const LoraTarget& target = spec.target;
  const MatrixShard& part = target.parts[index];
  const std::vector<std::string>& modules = ModulesOf(part, shared);
  const WeightFormat format = storage.weight.format();
  const bool packed = storage.weight.packed();
  const bool spread_over_all = target.moe_layer >= 0 && topology().expert_parallel;
  Parameter parameter{.name = modules.front() + ".weight",
                      .fused_name = shared ? "" : StackName(target, packed ? "_blocks" : "", ""),
                      .shape = {part.out, CodeCols(format, part.in)},
                      .experts = shared ? 0 : target.experts,
                      .rows = part.rows,
                      .cols = {CodeCols(format, part.cols.begin), CodeCols(format, part.cols.size)},
                      .primary = spread_over_all || FirstHolder(part.rows.size * part.cols.size, part.out * part.in),
                      .storage = &storage,
                      .storage_row = RowsBefore(target, index),
                      .spread = spec.dummy_gain * std::sqrt(3.0F / static_cast<float>(part.in)),
                      .role = packed ? Role::kCodes : Role::kFloats,
                      .power_of_two = formats_.power_of_two_scales()};
  if (shared) {
    parameter.slices = target.shared_experts;
    parameter.first_expert = target.experts;
    parameter.sliced_by_rows = target.parts.size() > 1;  // Gate and up; the intermediate axis is down's columns.
    parameter.shape[parameter.sliced_by_rows ? 0 : 1] *= parameter.slices;
  }
  const int values = table_.Add(parameter);
  for (const std::string& module : modules) table_.AddSpelling(values, module + ".weight");
  if (!packed) return values;

  for (int slice = 0; slice < (parameter.sliced_by_rows ? 1 : parameter.slices); ++slice)
    CheckColumnCut(modules.front(), format, part.in, {slice * part.in + part.cols.begin, part.cols.size});
  const int scales = table_.AddScales(values, absl::StrCat(modules.front(), ".", config_.scale_leaf),
                                      shared ? "" : StackName(target, "_scales", "_scale_inv"));
  for (const std::string& module : modules) {
    for (const char* leaf : kScaleLeaves) table_.AddSpelling(scales, module + leaf);
  }
  return values;
}

void Builder::DeclareStacks(const LoraTarget& target, const std::vector<int>& parameters) {
  std::vector<int> scales;
  scales.reserve(parameters.size());
  for (const int parameter : parameters) scales.push_back(table_.parameters()[parameter].partner);
  const WeightFormat format = table_.parameters()[parameters.front()].format();
  // Otherwise a block of the stack has rows of two parts, and no part's own scales can stand for it.
  const bool whole_blocks =
      format == WeightFormat::kMxfp4 || parameters.size() == 1 || target.parts.front().out % kFp8Group == 0;
  for (const std::string& name : target.fused_parameters) {
    table_.AddFusedSpelling(parameters, name, target.interleaved ? Stacking::kTransposed : Stacking::kByRows);
    if (target.interleaved && format == WeightFormat::kMxfp4) {
      table_.AddFusedSpelling(parameters, name + "_blocks", Stacking::kInGroups);
      table_.AddFusedSpelling(scales, name + "_scales", Stacking::kInterleaved);
    } else if (!target.interleaved && format != WeightFormat::kPlain && whole_blocks) {
      table_.AddFusedSpelling(scales, name + "_scale_inv");
    }
  }
}

const Storage& Builder::DeclareBiases(const LoraTarget& target, const Weight& weight) {
  const Storage& storage =
      table_.AddStorage({{View::Dense(nullptr, dtype_, weight.count, weight.out()), weight.count}, target.moe_layer});
  std::vector<int> parameters;
  for (size_t index = 0; index < target.parts.size(); ++index) {
    const MatrixShard& part = target.parts[index];
    Parameter parameter = Vector(part.modules.front() + ".bias", part.out, part.rows, storage);
    parameter.fused_name = target.interleaved ? StackName(target, "_bias", "") : "";
    parameter.experts = target.experts;
    parameter.primary |= target.moe_layer >= 0 && topology().expert_parallel;
    parameter.storage_col = RowsBefore(target, index);
    parameters.push_back(table_.Add(std::move(parameter)));
    for (const std::string& module : part.modules) table_.AddSpelling(parameters.back(), module + ".bias");
  }
  for (const std::string& name : target.fused_parameters) {
    if (target.interleaved) table_.AddFusedSpelling(parameters, name + "_bias", Stacking::kInterleaved);
  }
  return storage;
}

DeclaredWeight Builder::DeclareWeight(WeightSpec spec) {
  const LoraTarget& target = spec.target;
  const Placement& placement = table_.placement();
  const int slots = target.moe_layer < 0 ? 1 : placement.slots_per_rank() - placement.pooled;
  const WeightFormat format = ChooseFormat(spec, /*shared=*/false);
  DeclaredWeight declared{.weight = &StoreMatrices(target, format, {0, slots})};
  if (target.shared_experts > 0) {
    const WeightFormat shared_format = ChooseFormat(spec, /*shared=*/true);
    needs_pool_ |= placement.pooled == 0 && shared_format != format;
    if (placement.pooled > 0) declared.pool = &StoreMatrices(target, shared_format, {slots, placement.pooled});
  }
  for (size_t part = 0; part < target.parts.size(); ++part) {
    declared.parameters.push_back(DeclarePart(spec, part, *declared.weight, /*shared=*/false));
    if (target.shared_experts > 0)
      DeclarePart(spec, part, declared.pool != nullptr ? *declared.pool : *declared.weight, /*shared=*/true);
  }
  DeclareStacks(target, declared.parameters);
  if (spec.bias) declared.bias = &DeclareBiases(target, declared.weight->weight);
  declared.target = &table_.AddLoraTarget(std::move(spec.target));
  return declared;
}

}  // namespace moiety
