#include "runtime/models/quantisation.h"

#include <absl/strings/str_replace.h>

#include <algorithm>
#include <filesystem>
#include <set>

#include "core/json.h"
#include "core/text.h"

namespace moiety {
namespace {

void ReadBlockFp8(ConfigReader& section, Quantisation& quantisation) {
  section.OneOf("fmt", {"e4m3", "float8_e4m3fn"});
  section.OneOf("activation_scheme", {"dynamic"});
  section.Require(section.Numbers("weight_block_size") == std::vector<int32_t>{kFp8Group, kFp8Group},
                  "weight_block_size", "FP8 is supported only in blocks of [128, 128]");
  quantisation.dense = quantisation.experts = WeightFormat::kFp8;
  quantisation.power_of_two_scales = section.OneOf("scale_fmt", {"float", "ue8m0"}) == "ue8m0";
}

// These two read one of compressed-tensors' config_groups.
void ReadInt4Group(ConfigReader& group, Quantisation& quantisation) {
  ConfigReader weights = group.Section("weights");
  const int bits = weights.Count("num_bits");
  weights.Require(bits == 4, "num_bits", absl::StrCat("that is INT", bits, "; ", kSupportedQuantisation));
  weights.Require(weights.Text("strategy", "group") == "group", "strategy", kSupportedQuantisation);
  weights.Require(weights.Count("group_size") == kInt4Group, "group_size", kSupportedQuantisation);
  const auto order_is = [&](const char* json) { return weights.Equals("actorder", json); };
  weights.Require(!weights.Has("actorder") || order_is("false") || order_is(R"("weight")") || order_is(R"("static")"),
                  "actorder", "a group must be 32 neighbouring inputs");
  group.OneOf("format", {"pack-quantized"});
  group.Require(!group.Has("input_activations"), "input_activations", "INT4 weights read unquantised activations");
  quantisation.experts = WeightFormat::kInt4;
  if (std::ranges::count(group.Texts("targets"), "Linear") > 0) quantisation.dense = WeightFormat::kInt4;
}

// Returns how many rows share their scales.
int ReadFp8Group(ConfigReader& group) {
  ConfigReader weights = group.Section("weights");
  weights.Require(weights.Count("num_bits") == 8, "num_bits", kSupportedQuantisation);
  const std::string strategy = weights.Text("strategy", "");
  weights.Require(strategy == "channel" || strategy == "block", "strategy", kSupportedQuantisation);
  weights.Require(strategy != "block" || weights.Numbers("block_structure") == std::vector{kFp8Group, kFp8Group},
                  "block_structure", kSupportedQuantisation);
  ConfigReader inputs = group.Section("input_activations");
  inputs.Require(inputs.Keys().empty() || inputs.Flag("dynamic", false), "dynamic",
                 "static activation scales are not supported");
  return strategy == "block" ? kFp8Group : 1;
}

void ReadCompressedTensors(ConfigReader& section, Quantisation& quantisation) {
  ConfigReader groups = section.Section("config_groups");
  std::set<int> block_rows;
  for (const std::string& name : groups.Keys()) {
    ConfigReader group = groups.Section(name);
    ConfigReader weights = group.Section("weights");
    if (weights.OneOf("type", {"int", "float"}) == "int") {
      ReadInt4Group(group, quantisation);
      section.OneOf("format", {"pack-quantized", "mixed-precision"});
    } else {
      block_rows.insert(ReadFp8Group(group));
    }
    weights.Require(weights.Flag("symmetric", true), "symmetric", "zero points are not supported");
    group.Require(!group.Has("output_activations"), "output_activations", "it is not supported");
  }
  section.Require(!groups.Keys().empty() && block_rows.size() <= 1, "config_groups",
                  "compressed-tensors needs groups, and those of FP8 must have one strategy");
  section.Require(!section.Has("kv_cache_scheme"), "kv_cache_scheme", "a quantised KV cache is not supported");
  for (const char* key : {"sparsity_config", "transform_config"})
    section.Require(section.Section(key).Keys().empty(), key, "it is not supported");
  if (!block_rows.empty()) quantisation.dense = WeightFormat::kFp8;
  if (quantisation.experts != WeightFormat::kInt4) quantisation.experts = WeightFormat::kFp8;
  quantisation.fp8_block_rows = block_rows.contains(1) ? 1 : kFp8Group;
  quantisation.compressed_tensors = true;
  constexpr std::string_view kExpressionMark = "re:";
  for (const std::string& entry : section.Texts("ignore")) {
    if (entry.starts_with(kExpressionMark)) {
      quantisation.excluded_expressions.push_back(entry.substr(kExpressionMark.size()));
    } else {
      quantisation.excluded.push_back(entry);
    }
  }
}

// NVIDIA's Model Optimizer has one scale for each matrix, which the engine repeats for every row.
void ReadModelOptimizer(ConfigReader& section, Quantisation& quantisation) {
  section.Require(section.Text("quant_algo", "") == "FP8", "quant_algo", kSupportedQuantisation);
  quantisation.dense = quantisation.experts = WeightFormat::kFp8;
  quantisation.fp8_block_rows = 1;
  quantisation.model_optimizer = true;
  for (const std::string& pattern : section.Texts(section.Has("ignore") ? "ignore" : "exclude_modules"))
    quantisation.excluded_expressions.push_back(absl::StrReplaceAll(pattern, {{".", "\\."}, {"*", ".*"}}) + "$");
}

}  // namespace

Quantisation ReadQuantisation(ConfigReader& reader) {
  reader.Require(!reader.Has("compression_config"), "compression_config",
                 "compressed-tensors is read only from quantization_config");
  reader.Require(!reader.Has("quantization"), "quantization", absl::StrCat("that is MLX's; ", kSupportedQuantisation));
  Quantisation quantisation;
  quantisation.overridden = reader.Overridden("quantization_config");
  if (!reader.Has("quantization_config")) return quantisation;

  ConfigReader section = reader.Section("quantization_config");
  if (section.Has("quant_algo")) {
    ReadModelOptimizer(section, quantisation);
    return quantisation;
  }
  for (const char* key : {"load_in_4bit", "load_in_8bit"})
    section.Require(!section.Flag(key, false), key, absl::StrCat("that is bitsandbytes; ", kSupportedQuantisation));
  const std::string method = section.Text("quant_method", "");
  if (method == "compressed-tensors") {
    ReadCompressedTensors(section, quantisation);
    return quantisation;
  }
  section.Require(method == "fp8" || method == "mxfp4", "quant_method", kSupportedQuantisation);
  if (method == "fp8") ReadBlockFp8(section, quantisation);
  if (method == "mxfp4" || reader.OneOf("expert_dtype", {"fp8", "fp4"}) == "fp4")
    quantisation.experts = WeightFormat::kMxfp4;
  quantisation.overridden |= reader.Overridden("expert_dtype");
  quantisation.excluded = section.Texts(section.Has("ignored_layers") ? "ignored_layers" : "modules_to_not_convert");
  return quantisation;
}

Status ReadModelOptimizerFile(const std::string& folder, Quantisation& quantisation) {
  const std::string path = folder + "/hf_quant_config.json";
  if (std::error_code ignored; !std::filesystem::exists(path, ignored)) return OkStatus();
  ASSIGN_OR_RETURN(const Json json, ReadJsonFile(path));
  ConfigFindings findings;
  ConfigReader section = ConfigReader(json, findings).Section("quantization");
  if (!section.Has("quant_algo")) return OkStatus();
  section.Require(quantisation.model_optimizer || quantisation.experts == WeightFormat::kPlain, "quant_algo",
                  "quantization_config in config.json names another method");
  ReadModelOptimizer(section, quantisation);
  return WithContext(findings.status, path);
}

Status QuantiseToFp8(Quantisation& quantisation) {
  if (quantisation.dense == WeightFormat::kFp8) return OkStatus();
  if (quantisation.experts != WeightFormat::kPlain) {
    return Invalid("--quantization fp8 is for a checkpoint of floats, but this one's experts are ",
                   NameOf(quantisation.experts), "; leave the flag out");
  }
  quantisation.dense = quantisation.experts = WeightFormat::kFp8;
  quantisation.on_load = true;
  return OkStatus();
}

Status RefuseForeignFiles(const std::string& model) {
  std::filesystem::path gguf = model.ends_with(".gguf") ? model : "";
  bool has_safetensors = false;
  std::error_code error;
  for (std::filesystem::directory_iterator entry(model, error), end; !error && entry != end; entry.increment(error)) {
    if (entry->path().extension() == ".gguf") gguf = entry->path();
    has_safetensors |= entry->path().extension() == ".safetensors";
  }
  if (!gguf.empty() && !has_safetensors)
    return Invalid(Quoted(gguf.filename().string()), " is GGUF; ", kSupportedQuantisation, ", in safetensors files");
  return OkStatus();
}

}  // namespace moiety
