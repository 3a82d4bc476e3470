// ParameterTable::Resolve: finds the parameters that an incoming tensor fills, from its name, type and shape alone.
#include <absl/strings/match.h>
#include <absl/strings/str_replace.h>

#include <algorithm>

#include "core/text.h"
#include "runtime/weights/formats.h"
#include "runtime/weights/parameter_table.h"

namespace moiety {
namespace {

// The rule that a tensor of this type breaks, or "" if it can fill the parameter.
std::string TypeRule(const Parameter& parameter, const std::string& name, Stacking stacking, DType dtype) {
  const bool fp8 = parameter.format() == WeightFormat::kFp8;
  const auto unless = [](bool holds, const char* rule) { return holds ? "" : rule; };
  if (parameter.role == Role::kIndices)
    return unless(dtype == DType::kI64 || dtype == DType::kI32, "indices must be I64 or I32");
  if (parameter.role == Role::kScales && fp8)
    return unless(IsPlainFloat(dtype) || dtype == DType::kF8E8M0, "FP8 scales must be F32, BF16 or F8_E8M0");
  if (parameter.format() == WeightFormat::kInt4 && parameter.role == Role::kScales)
    return unless(IsPlainFloat(dtype), "INT4 scales must be BF16, F16, F32 or F64");
  if (parameter.role == Role::kScales)
    return unless(dtype == DType::kF8E8M0 || dtype == DType::kU8, "MXFP4 scales must be F8_E8M0 or U8");
  if (parameter.role == Role::kFloats || stacking == Stacking::kTransposed)
    return unless(IsPlainFloat(dtype), "this weight is not packed, so it must be BF16, F16, F32 or F64");
  if (parameter.format() == WeightFormat::kInt4) {
    return unless(name.ends_with(kInt4CodesLeaf) ? dtype == DType::kI32 : IsPlainFloat(dtype),
                  "the model stores this weight as INT4, so it takes a weight_packed in I32, or a weight in floats");
  }
  return unless(FormatOfType(dtype) == parameter.format() || (IsPlainFloat(dtype) && stacking != Stacking::kInGroups),
                fp8 ? "the model stores this weight as F8_E4M3" : "the model stores this weight as MXFP4, in U8 or I8");
}

// The shape of a tensor that holds `parts` matrices [rows, cols], or vectors, for every expert.
Shape StackedShape(const Parameter& first, Stacking stacking, int64_t parts, int64_t cols) {
  constexpr int kGroupBytes = kMxfp4Group / 2;
  if (first.shape.size() == 1) return {first.experts, parts * cols};
  const int64_t rows = parts * first.total_rows();
  if (stacking == Stacking::kInGroups) return {first.experts, rows, cols / kGroupBytes, kGroupBytes};
  return stacking == Stacking::kTransposed ? Shape{first.experts, cols, rows} : Shape{first.experts, rows, cols};
}

// Where one of those parts lies within one expert's elements.
Piece StackedPiece(const Parameter& first, Stacking stacking, int64_t part, int64_t parts, int64_t cols) {
  const int64_t rows = first.total_rows();
  if (stacking == Stacking::kByRows) return {.offset = part * rows * cols, .row_step = cols};
  if (first.shape.size() == 1) return {.offset = part, .row_step = parts * cols, .col_step = parts};
  if (stacking == Stacking::kTransposed) return {.offset = part, .row_step = parts, .col_step = parts * rows};
  return {.offset = part * cols, .row_step = parts * cols};
}

// Whether these are FP8 scales of which a checkpoint has one for each row. The engine keeps one for each 128 inputs.
bool TakesRowScales(const Parameter& parameter) {
  return parameter.role == Role::kScales && parameter.format() == WeightFormat::kFp8 && parameter.block_rows == 1;
}

const char* BlockRule(const Parameter& parameter) {
  if (parameter.role != Role::kScales) return "";
  if (TakesRowScales(parameter)) return ", or one scale for each row or for the whole matrix";
  return parameter.format() == WeightFormat::kFp8 ? "; it has FP8 with a scale for each block of 128 x 128"
                                                  : "; 4-bit weights have a scale for each 32 inputs of a row";
}

}  // namespace

StatusOr<Resolution> ParameterTable::SkipOrRefuse(const std::string& name, const std::string& released,
                                                  int expert) const {
  for (const SkipRule& rule : skip_rules_) {
    if (released.starts_with(rule.prefix) && released.ends_with(rule.suffix))
      return Resolution{.skipped = rule.reason, .marker = rule.marker};
  }
  RETURN_IF_ERROR(RefuseForeignTensor(name));
  if (released.ends_with(kInt4CodesLeaf)) {
    return Invalid("tensor ", Quoted(name), " holds INT4 codes, but the model has no such matrix in INT4; only routed ",
                   "experts may be, and those of a layer must have one format");
  }
  std::vector<std::string> known;
  known.reserve(spellings_.size());
  for (const auto& [spelling, unused] : spellings_)
    known.push_back(absl::StrReplaceAll(spelling, {{"{e}", std::to_string(std::max(expert, 0))}}));
  std::ranges::sort(known);
  const bool scale = released.ends_with("scale_inv") || released.ends_with("_scales");
  return Invalid("unknown tensor ", Quoted(name), ": the model's config has no place for it",
                 scale ? "; scales go with a packed weight, whose stacked parts must be whole blocks" : "",
                 DidYouMean(released, known));
}

StatusOr<Resolution> ParameterTable::Resolve(const std::string& name, DType dtype, const Shape& shape) const {
  const std::string released = ReleasedName(name, renames_);
  std::string key = released;
  const int expert = TakeExpert(key);
  const auto found = absl::StrContains(released, "{e}") ? spellings_.end() : spellings_.find(key);
  if (found == spellings_.end()) return SkipOrRefuse(name, released, expert);

  const Spelling& spelling = found->second;
  const Parameter& first = parameters_[spelling.parameters.front()];
  if (expert >= first.experts)
    return Invalid("unknown tensor ", Quoted(name), ": the layer has ", first.experts, " experts");
  if (const std::string rule = TypeRule(first, key, spelling.stacking, dtype); !rule.empty())
    return Invalid("tensor ", Quoted(name), " has the type ", NameOf(dtype), "; ", rule);

  const bool quantise = first.role == Role::kCodes && IsPlainFloat(dtype);
  const bool row_scales = TakesRowScales(first) && IsPlainFloat(dtype) && !shape.empty() && shape.back() == 1;
  const int64_t cols = row_scales ? 1 : quantise ? first.total_inputs() : first.total_cols();
  const auto parts = std::ssize(spelling.parameters);
  Shape expected = first.shape;
  expected.back() = cols;
  if (spelling.fused) expected = StackedShape(first, spelling.stacking, parts, cols);
  const bool one_scale =
      TakesRowScales(first) && IsPlainFloat(dtype) && !spelling.fused && (shape.empty() || shape == Shape{1});
  if (shape != expected && !one_scale) {
    return Invalid("tensor ", Quoted(name), " has the shape ", ShapeText(shape), ", but the model's config gives it ",
                   ShapeText(expected), BlockRule(first));
  }

  Resolution resolution{.tied = spelling.tied};
  for (int matrix = 0; matrix < (spelling.fused ? first.experts : 1); ++matrix) {
    for (int64_t part = 0; part < parts; ++part) {
      Piece piece = StackedPiece(first, spelling.stacking, part, parts, cols);
      piece.parameter = spelling.parameters[part];
      piece.expert = spelling.fused ? matrix : std::max(expert, 0);
      piece.offset += matrix * parts * first.total_rows() * cols;
      piece.quantise = quantise;
      if (row_scales) piece.col_step = 0;
      if (one_scale) piece.row_step = piece.col_step = 0;
      resolution.pieces.push_back(piece);
      if (!quantise) continue;
      piece.parameter = parameters_[piece.parameter].partner;
      resolution.pieces.push_back(piece);
    }
  }
  return resolution;
}

StatusOr<Resolution> ParameterTable::ResolveStored(const HostTensor& tensor) const {
  ASSIGN_OR_RETURN(Resolution resolution, Resolve(tensor.name, tensor.dtype, tensor.shape));
  if (quantises_on_load_ || resolution.pieces.empty() || !resolution.pieces.front().quantise) return resolution;
  return Invalid("tensor ", Quoted(tensor.name), " has the type ", NameOf(tensor.dtype), ", but its layer's first ",
                 "expert is ", NameOf(parameters_[resolution.pieces.front().parameter].format()),
                 "; the routed experts of a layer must have one format");
}

}  // namespace moiety
