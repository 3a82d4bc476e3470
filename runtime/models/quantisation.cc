#include "runtime/models/quantisation.h"

#include <filesystem>

#include "core/json.h"
#include "core/text.h"

namespace moiety {
namespace {

void ReadBlockFp8(ConfigReader& section, Quantisation& quantisation) {
  section.OneOf("fmt", {"e4m3"});
  section.OneOf("activation_scheme", {"dynamic"});
  section.Require(section.Numbers("weight_block_size") == std::vector<int32_t>{kFp8Group, kFp8Group},
                  "weight_block_size", "FP8 is supported only in blocks of [128, 128]");
  quantisation.dense = quantisation.experts = WeightFormat::kFp8;
  quantisation.power_of_two_scales = section.OneOf("scale_fmt", {"float", "ue8m0"}) == "ue8m0";
}

// NVIDIA's Model Optimizer describes its exports in a file of their own.
Status RefuseModelOptimizer(const std::string& folder) {
  const std::string path = folder + "/hf_quant_config.json";
  if (std::error_code ignored; !std::filesystem::exists(path, ignored)) return OkStatus();
  ASSIGN_OR_RETURN(const Json json, ReadJsonFile(path));
  ConfigFindings findings;
  ConfigReader section = ConfigReader(json, findings).Section("quantization");
  section.Require(!section.Has("quant_algo"), "quant_algo", kSupportedQuantisation);
  return WithContext(findings.status, path);
}

}  // namespace

Quantisation ReadQuantisation(ConfigReader& reader) {
  reader.Require(!reader.Has("compression_config"), "compression_config",
                 absl::StrCat("that is compressed-tensors; ", kSupportedQuantisation));
  reader.Require(!reader.Has("quantization"), "quantization", absl::StrCat("that is MLX's; ", kSupportedQuantisation));
  Quantisation quantisation;
  quantisation.overridden = reader.Overridden("quantization_config");
  if (!reader.Has("quantization_config")) return quantisation;

  ConfigReader section = reader.Section("quantization_config");
  section.Require(!section.Has("quant_algo"), "quant_algo", kSupportedQuantisation);
  for (const char* key : {"load_in_4bit", "load_in_8bit"})
    section.Require(!section.Flag(key, false), key, absl::StrCat("that is bitsandbytes; ", kSupportedQuantisation));
  const std::string method = section.Text("quant_method", "");
  section.Require(method == "fp8" || method == "mxfp4", "quant_method", kSupportedQuantisation);
  if (method == "fp8") ReadBlockFp8(section, quantisation);
  if (method == "mxfp4" || reader.OneOf("expert_dtype", {"fp8", "fp4"}) == "fp4")
    quantisation.experts = WeightFormat::kMxfp4;
  quantisation.overridden |= reader.Overridden("expert_dtype");
  quantisation.excluded = section.Texts(section.Has("ignored_layers") ? "ignored_layers" : "modules_to_not_convert");
  return quantisation;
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
  return RefuseModelOptimizer(model);
}

}  // namespace moiety
