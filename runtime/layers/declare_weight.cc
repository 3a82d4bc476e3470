// Builder::DeclareWeight: it chooses a weight's format, reserves its storage, and registers every name under which its
// values, scales and biases may arrive.
#include <algorithm>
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

int64_t RowsBefore(const ShardedWeight& sharded, size_t part) {
  int64_t rows = 0;
  for (size_t i = 0; i < part; ++i) rows += sharded.parts[i].rows.size;
  return rows;
}

// How many consecutive rows can share one stored row of scales. That is a block's rows, unless a shard, a part,
// a slice of the shared MLP, a group or an expert begins within a block.
int SharingRows(const ShardedWeight& sharded, int block_rows) {
  int64_t rows = block_rows;
  for (size_t i = 0; i < sharded.parts.size(); ++i) {
    int64_t before = RowsBefore(sharded, i);
    for (const Range band : sharded.parts[i].RowRanges()) {
      rows = std::gcd(rows, std::gcd(band.begin, before));
      before += band.size;
    }
    if (sharded.shared_experts > 1) rows = std::gcd(rows, sharded.parts[i].out);
  }
  if (sharded.groups > 1) rows = std::gcd(rows, sharded.parts.front().rows.size / sharded.groups);
  if (sharded.routed()) rows = std::gcd(rows, RowsBefore(sharded, sharded.parts.size()));
  return static_cast<int>(rows);
}

// For messages, the released name of the tensor that holds a weight for all experts, or "" for a dense weight.
std::string StackName(const ShardedWeight& sharded, const char* if_interleaved, const char* otherwise) {
  if (sharded.fused_parameters.empty()) return "";
  return sharded.fused_parameters.front() + (sharded.interleaved ? if_interleaved : otherwise);
}

}  // namespace

bool Builder::IsPacked(const MatrixShard& part) const {
  return formats_.Of(part.modules, {}, /*routed=*/false) != WeightFormat::kPlain;
}

WeightFormat Builder::ChooseFormat(const WeightSpec& spec, bool shared) {
  const ShardedWeight& sharded = spec.weight;
  if (spec.never_packed || spec.replaceable) return WeightFormat::kPlain;
  const bool routed = sharded.routed() && !shared;
  const auto format_of = [&](const MatrixShard& part) {
    return formats_.Of(ModulesOf(part, shared), routed ? sharded.fused_parameters : std::vector<std::string>(), routed);
  };
  const WeightFormat format = format_of(sharded.parts.front());
  const std::string first = Quoted(ModulesOf(sharded.parts.front(), shared).front());
  for (const MatrixShard& part : sharded.parts) {
    if (format_of(part) == format) continue;
    status_.Update(Invalid(first, " is ", NameOf(format), " and ", Quoted(ModulesOf(part, shared).front()), " is ",
                           NameOf(format_of(part)), ", but they run as one matrix; store them in one format"));
  }
  if (HasFourBits(format) && !routed) {
    status_.Update(Invalid(first, " is stored as integers, but only routed experts may be; ", kSupportedQuantisation));
  }
  return format;
}

// Kernels count a shard's blocks of scales from its first column. So a shard must begin where a block does, or lie
// entirely within one block.
void Builder::CheckColumnCut(const std::string& module, WeightFormat format, int64_t in, Range cols) {
  const int group = GroupSize(format);
  if (HasFourBits(format) && in % group != 0) {
    status_.Update(
        Invalid(Quoted(module), " has ", in, " inputs, but ", NameOf(format), " needs a multiple of ", group));
  }
  const bool within_one = format == WeightFormat::kFp8 && cols.begin / group == (cols.end() - 1) / group;
  if (cols.begin % group == 0 || within_one) return;
  status_.Update(Invalid(Quoted(module), " would be cut at input ", cols.begin, ", inside a block of ", group,
                         " that shares a scale; change --tensor-parallel-size",
                         table_.placement().experts > config_.moe.experts ? ", or leave out --mix-placement" : ""));
}

const Storage& Builder::StoreMatrices(const ShardedWeight& sharded, WeightFormat format, Range expert_slots) {
  const int64_t rows = expert_slots.size * RowsBefore(sharded, sharded.parts.size());
  const int64_t in = sharded.parts.front().cols.size;
  Weight weight{.values = View::Dense(nullptr, dtype_, rows, in), .count = expert_slots.size, .factor_type = dtype_};
  if (format != WeightFormat::kPlain) {
    weight.values = View::Dense(nullptr, CodeType(format), rows, CodeCols(format, in));
    weight.scale_rows = SharingRows(sharded, formats_.BlockRows(format));
    weight.scales = View::Dense(nullptr, ScaleType(format), CeilDiv(rows, weight.scale_rows), ScaleCols(format, in));
  }
  return table_.AddStorage(
      {weight, sharded.moe_layer, static_cast<int>(expert_slots.begin), /*compressible=*/sharded.routed()});
}

int Builder::DeclarePart(const WeightSpec& spec, size_t index, const Storage& storage, bool shared) {
  const ShardedWeight& sharded = spec.weight;
  const MatrixShard& part = sharded.parts[index];
  const std::vector<std::string>& modules = ModulesOf(part, shared);
  const WeightFormat format = storage.weight.format();
  const bool packed = storage.weight.packed();
  const bool spread_over_all = sharded.routed() && topology().expert_parallel;
  const bool int4 = format == WeightFormat::kInt4;
  const bool stacks = !shared && !int4;  // Whether one tensor may hold what is stored here for all experts.
  const char* leaf = int4 ? kInt4CodesLeaf : ".weight";
  Parameter parameter{.name = modules.front() + leaf,
                      .fused_name = stacks ? StackName(sharded, packed ? "_blocks" : "", "") : "",
                      .shape = {part.out, CodeCols(format, part.in)},
                      .experts = shared ? 0 : sharded.experts,
                      .rows = part.rows,
                      .cols = {CodeCols(format, part.cols.begin), CodeCols(format, part.cols.size)},
                      .primary = spread_over_all || FirstHolder(part.rows.size * part.cols.size, part.out * part.in),
                      .storage = &storage,
                      .storage_row = RowsBefore(sharded, index),
                      .purpose = spec.purpose,
                      .experts_per_token = sharded.routed() && !shared ? config_.moe.rule.top_k : 0,
                      .role = packed ? Role::kCodes : Role::kFloats,
                      .power_of_two = formats_.power_of_two_scales(),
                      .block_rows = formats_.BlockRows(format),
                      .bands = part.bands};
  if (shared) {
    parameter.slices = sharded.shared_experts;
    parameter.first_expert = sharded.experts;
    parameter.sliced_by_rows = sharded.precedes_activation();
    parameter.shape[parameter.sliced_by_rows ? 0 : 1] *= parameter.slices;
  }
  const int values = table_.Add(parameter);
  for (const std::string& module : modules) {
    table_.AddSpelling(values, module + leaf);
    if (int4) table_.AddSpelling(values, module + ".weight");  // For floats that are pushed.
  }
  if (!packed) return values;

  for (int slice = 0; slice < (parameter.sliced_by_rows ? 1 : parameter.slices); ++slice)
    CheckColumnCut(modules.front(), format, part.in, {slice * part.in + part.cols.begin, part.cols.size});
  const int scales = table_.AddScales(values, absl::StrCat(modules.front(), ".", config_.scale_leaf),
                                      stacks ? StackName(sharded, "_scales", "_scale_inv") : "");
  for (const std::string& module : modules) {
    for (const char* scale_leaf : kScaleLeaves) table_.AddSpelling(scales, module + scale_leaf);
  }
  return values;
}

void Builder::DeclareStacks(const ShardedWeight& sharded, const std::vector<int>& parameters) {
  std::vector<int> scales;
  scales.reserve(parameters.size());
  for (const int parameter : parameters) scales.push_back(table_.parameters()[parameter].partner);
  const WeightFormat format = table_.parameters()[parameters.front()].format();
  // Fused scales are accepted only if no block has rows of both gate and up, since each part keeps scales of its own.
  const bool whole_blocks = parameters.size() == 1 || sharded.parts.front().out % formats_.BlockRows(format) == 0;
  for (const std::string& name : sharded.fused_parameters) {
    table_.AddFusedSpelling(parameters, name, sharded.interleaved ? Stacking::kTransposed : Stacking::kByRows);
    if (sharded.interleaved && format == WeightFormat::kMxfp4) {
      table_.AddFusedSpelling(parameters, name + "_blocks", Stacking::kInGroups);
      table_.AddFusedSpelling(scales, name + "_scales", Stacking::kInterleaved);
    } else if (!sharded.interleaved && format != WeightFormat::kPlain && format != WeightFormat::kInt4 &&
               whole_blocks) {
      table_.AddFusedSpelling(scales, name + "_scale_inv");
    }
  }
}

const Storage& Builder::DeclareBiases(const ShardedWeight& sharded, const Weight& weight) {
  const Storage& storage =
      table_.AddStorage({{View::Dense(nullptr, dtype_, weight.count, weight.out()), weight.count}, sharded.moe_layer});
  std::vector<int> parameters;
  for (size_t index = 0; index < sharded.parts.size(); ++index) {
    const MatrixShard& part = sharded.parts[index];
    Parameter parameter = Vector(part.modules.front() + ".bias", part.out, part.rows, storage);
    parameter.fused_name = sharded.interleaved ? StackName(sharded, "_bias", "") : "";
    parameter.experts = sharded.experts;
    parameter.primary |= sharded.routed() && topology().expert_parallel;
    parameter.storage_col = RowsBefore(sharded, index);
    parameters.push_back(table_.Add(std::move(parameter)));
    for (const std::string& module : part.modules) table_.AddSpelling(parameters.back(), module + ".bias");
  }
  for (const std::string& name : sharded.fused_parameters) {
    if (sharded.interleaved) table_.AddFusedSpelling(parameters, name + "_bias", Stacking::kInterleaved);
  }
  return storage;
}

DeclaredWeight Builder::DeclareWeight(WeightSpec spec) {
  const ShardedWeight& sharded = spec.weight;
  const Placement& placement = table_.placement();
  const int matrices = sharded.routed() ? placement.slots_per_rank() - placement.pooled : 1;
  const WeightFormat format = ChooseFormat(spec, /*shared=*/false);
  DeclaredWeight declared{.weight = &StoreMatrices(sharded, format, {0, matrices})};
  if (sharded.shared_experts > 0) {
    const WeightFormat shared_format = ChooseFormat(spec, /*shared=*/true);
    needs_pool_ |= placement.pooled == 0 && shared_format != format;
    if (placement.pooled > 0) declared.pool = &StoreMatrices(sharded, shared_format, {matrices, placement.pooled});
  }
  std::vector<int> parameters;
  for (size_t part = 0; part < sharded.parts.size(); ++part) {
    parameters.push_back(DeclarePart(spec, part, *declared.weight, /*shared=*/false));
    if (sharded.shared_experts > 0)
      DeclarePart(spec, part, declared.pool != nullptr ? *declared.pool : *declared.weight, /*shared=*/true);
  }
  DeclareStacks(sharded, parameters);
  if (spec.bias) declared.bias = &DeclareBiases(sharded, declared.weight->weight);
  declared.target = &table_.AddLoraTarget({.base = std::move(spec.weight),
                                           .stage = spec.stage,
                                           .replaceable = spec.replaceable,
                                           .trainer_may_lack = spec.trainer_may_lack,
                                           .fused_modules = std::move(spec.fused_modules),
                                           .companions = std::move(spec.companions)});
  return declared;
}

}  // namespace moiety
