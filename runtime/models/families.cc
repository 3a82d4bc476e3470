#include "runtime/models/families.h"

#include <map>
#include <vector>

namespace moiety {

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
                                                                          {"nemotron_h", ReadNemotronH},
                                                                          {"olmoe", ReadOlmoe},
                                                                          {"qwen2", ReadQwen2},
                                                                          {"qwen3", ReadQwen3},
                                                                          {"qwen3_5", ReadQwen35},
                                                                          {"qwen3_5_moe", ReadQwen35Moe},
                                                                          {"qwen3_5_moe_text", ReadQwen35MoeText},
                                                                          {"qwen3_5_text", ReadQwen35Text},
                                                                          {"qwen3_moe", ReadQwen3Moe},
                                                                          {"qwen3_next", ReadQwen3Next}};
  std::vector<std::string> names;
  names.reserve(families.size());
  for (const auto& family : families) names.push_back(family.first);
  reader.Require(reader.Has("model_type"), "model_type", "it must name the model's family");
  const std::string type = reader.OneOf("model_type", names);
  if (!families.contains(type)) return {};
  ModelConfig config = families.at(type)(reader);
  config.model_type = type;
  return config;
}

}  // namespace moiety
