#include "runtime/models/families.h"

#include <algorithm>
#include <map>
#include <string_view>
#include <vector>

namespace moiety {
namespace {

constexpr std::string_view kRecurrentFamilies[] = {"kimi_linear",      "nemotron_h",   "qwen3_5",   "qwen3_5_moe",
                                                   "qwen3_5_moe_text", "qwen3_5_text", "qwen3_next"};

}  // namespace

ModelConfig ReadModelConfig(ConfigReader& reader) {
  const std::map<std::string, ModelConfig (*)(ConfigReader&)> families = {{"deepseek_v2", ReadDeepseekV2},
                                                                          {"deepseek_v3", ReadDeepseekV3},
                                                                          {"deepseek_v32", ReadDeepseekV32},
                                                                          {"deepseek_v4", ReadDeepseekV4},
                                                                          {"glm4_moe", ReadGlm4Moe},
                                                                          {"glm4_moe_lite", ReadGlm4MoeLite},
                                                                          {"glm_moe_dsa", ReadGlmMoeDsa},
                                                                          {"gpt_oss", ReadGptOss},
                                                                          {"granitemoe", ReadGraniteMoe},
                                                                          {"kimi_k2", ReadDeepseekV3},
                                                                          {"kimi_k25", ReadKimiK25},
                                                                          {"llama", ReadLlama},
                                                                          {"minimax_m2", ReadMinimaxM2},
                                                                          {"mistral", ReadMistral},
                                                                          {"mixtral", ReadMixtral},
                                                                          {"olmoe", ReadOlmoe},
                                                                          {"qwen2", ReadQwen2},
                                                                          {"qwen3", ReadQwen3},
                                                                          {"qwen3_moe", ReadQwen3Moe}};
  std::vector<std::string> names;
  names.reserve(families.size());
  for (const auto& family : families) names.push_back(family.first);
  reader.Require(reader.Has("model_type"), "model_type", "it must name the model's family");
  reader.Require(std::ranges::count(kRecurrentFamilies, reader.Text("model_type", "")) == 0, "model_type",
                 "its layers keep a recurrent state, which is not supported");
  const std::string type = reader.OneOf("model_type", names);
  if (!families.contains(type)) return {};
  ModelConfig config = families.at(type)(reader);
  config.model_type = type;
  return config;
}

}  // namespace moiety
