#include "runtime/weights/formats.h"

#include <absl/strings/match.h>
#include <absl/strings/str_join.h>
#include <absl/strings/str_replace.h>
#include <absl/strings/str_split.h>
#include <re2/re2.h>

#include <algorithm>

#include "core/text.h"

namespace moiety {
namespace {

struct ForeignMark {
  const char* text;
  const char* quantisation;
};

constexpr ForeignMark kForeignMarks[] = {{".qweight", "GPTQ or AWQ"},
                                         {".qzeros", "GPTQ or AWQ"},
                                         {".g_idx", "GPTQ"},
                                         {".weight_scale_2", "NVFP4"},
                                         {".weight_global_scale", "NVFP4"},
                                         {".weight_zero_point", "asymmetric"},
                                         {".weight_g_idx", "GPTQ"},
                                         {".input_scale", "static FP8 or NVFP4"},
                                         {".absmax", "bitsandbytes"},
                                         {".quant_state", "bitsandbytes"},
                                         {".SCB", "bitsandbytes"},
                                         {".W_q", "HQQ"},
                                         {".trellis", "EXL3"},
                                         {".biases", "MLX"}};

bool HasSegments(const std::string& path, const std::string& pattern) {
  const std::vector<std::string> segments = absl::StrSplit(path, '.');
  const std::vector<std::string> wanted = absl::StrSplit(pattern, '.');
  const auto same = [](const std::string& have, const std::string& want) { return have == want || want == "*"; };
  return std::search(segments.begin(), segments.end(), wanted.begin(), wanted.end(), same) != segments.end();
}

}  // namespace

const char* NameOf(WeightFormat format) {
  if (format == WeightFormat::kPlain) return "not quantised";
  return format == WeightFormat::kFp8 ? "FP8" : format == WeightFormat::kInt4 ? "INT4" : "MXFP4";
}

WeightFormat FormatOfType(DType dtype) {
  if (dtype == DType::kF8E4M3) return WeightFormat::kFp8;
  return dtype == DType::kU8 || dtype == DType::kI8 ? WeightFormat::kMxfp4 : WeightFormat::kPlain;
}

std::string NamesOfPacked(const std::set<WeightFormat>& formats) {
  std::vector<std::string> names;
  for (const WeightFormat format : formats) {
    if (format != WeightFormat::kPlain) names.emplace_back(NameOf(format));
  }
  return names.empty() ? NameOf(WeightFormat::kPlain) : absl::StrJoin(names, " and ");
}

Status RefuseForeignTensor(const std::string& name) {
  for (const ForeignMark& mark : kForeignMarks) {
    if (!absl::StrContains(name, mark.text)) continue;
    return Invalid("tensor ", Quoted(name), " belongs to ", mark.quantisation, " quantisation; ",
                   kSupportedQuantisation);
  }
  return OkStatus();
}

StatusOr<Formats> Formats::Make(Quantisation config, const TensorSet* checkpoint, Renames renames) {
  Formats formats;
  formats.config_ = std::move(config);
  formats.renames_ = std::move(renames);
  for (std::string& pattern : formats.config_.excluded) pattern = Renamed(pattern, formats.renames_);
  if (checkpoint == nullptr) {
    for (const std::string& text : formats.config_.excluded_expressions) {
      const auto& expression =
          formats.excluded_expressions_.emplace_back(std::make_shared<RE2>("^(?:" + text + ")", RE2::Quiet));
      if (!expression->ok()) return Invalid("quantization_config.ignore has ", Quoted(text), ": ", expression->error());
    }
    formats.Note(formats.config_.dense, /*routed=*/false);
    formats.Note(formats.config_.experts, /*routed=*/true);
    return formats;
  }
  std::set<WeightFormat> stored;
  for (const HostTensor& tensor : checkpoint->tensors) {
    std::string name = tensor.name;
    if (TakeExpert(name) > 0 || (formats.model_optimizer() && name.ends_with(".input_scale"))) continue;
    RETURN_IF_ERROR(RefuseForeignTensor(tensor.name));
    name = ReleasedName(name, formats.renames_);
    const bool routed = absl::StrContains(name, ".experts.");
    const WeightFormat format = name.ends_with(kInt4CodesLeaf) ? WeightFormat::kInt4 : FormatOfType(tensor.dtype);
    if (format == WeightFormat::kInt4 && !formats.has_int4()) {
      return Invalid("tensor ", Quoted(tensor.name), " holds packed codes, but config.json has no quantization_config ",
                     "for compressed-tensors' INT4");
    }
    if (routed || format == WeightFormat::kFp8) {
      formats.Note(format, routed);
      stored.insert(format);
    }
    // E8M0 scales are powers of two. Those of routed experts may be MXFP4's, which say nothing about FP8's scales.
    if (tensor.dtype == DType::kF8E8M0 && !routed) formats.config_.power_of_two_scales = true;
    formats.types_.emplace(std::move(name), tensor.dtype);
  }
  if (formats.config_.on_load) {
    stored.erase(WeightFormat::kPlain);
    if (stored.empty()) return Make(std::move(formats.config_), nullptr, std::move(formats.renames_));
    return Invalid("--quantization fp8 is for a checkpoint of floats, but this one has ", NamesOfPacked(stored),
                   " tensors; leave the flag out");
  }
  const std::string asked = NamesOfPacked({formats.config_.dense, formats.config_.experts});
  if (formats.config_.overridden && asked != NamesOfPacked(stored)) {
    return Invalid("--hf-overrides asks for weights that are ", asked, ", but the checkpoint's are ",
                   NamesOfPacked(stored), " and load as they are; --quantization fp8 quantises floats");
  }
  return formats;
}

void Formats::Note(WeightFormat format, bool routed) {
  int& group = routed ? routed_group_ : dense_group_;
  if (format != WeightFormat::kPlain) group = std::max(group, GroupSize(format));
}

std::optional<WeightFormat> Formats::Stored(const std::string& name) const {
  const auto found = types_.find(Renamed(name, renames_));
  return found == types_.end() ? std::nullopt : std::optional(FormatOfType(found->second));
}

bool Formats::Excluded(const std::string& module) const {
  const auto listed = [&](const std::string& pattern) { return HasSegments(module, pattern); };
  const auto matched = [&](const auto& expression) { return RE2::PartialMatch(module, *expression); };
  return std::ranges::any_of(config_.excluded, listed) || std::ranges::any_of(excluded_expressions_, matched);
}

WeightFormat Formats::Of(const std::vector<std::string>& modules, const std::vector<std::string>& fused,
                         bool routed) const {
  for (const std::string& module : modules) {
    if (const auto format = Stored(module + ".weight")) return *format;
    if (Stored(module + kInt4CodesLeaf)) return WeightFormat::kInt4;
  }
  for (const std::string& name : fused) {
    if (const auto format = Stored(name)) return *format;
    if (Stored(name + "_blocks")) return WeightFormat::kMxfp4;
  }
  const std::string module = absl::StrReplaceAll(Renamed(modules.front(), renames_), {{"{e}", "0"}});
  // A matrix that a checkpoint lacks is refused later, by name.
  if (Group(routed) == 1 || Excluded(module)) return WeightFormat::kPlain;
  return routed ? config_.experts : config_.dense;
}

}  // namespace moiety
