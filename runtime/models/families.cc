#include "runtime/models/families.h"

#include <map>
#include <vector>

namespace moiety {

ModelConfig ReadModelConfig(ConfigReader& reader) {
  const std::map<std::string, ModelConfig (*)(ConfigReader&)> families = {{"deepseek_v2", ReadDeepseekV2},
                                                                          {"deepseek_v3", ReadDeepseekV3},
                                                                          {"deepseek_v32", ReadDeepseekV32},
                                                                          {"deepseek_v4", ReadDeepseekV4},
                                                                          {"glm_moe_dsa", ReadGlmMoeDsa},
                                                                          {"gpt_oss", ReadGptOss},
                                                                          {"granitemoe", ReadGraniteMoe},
                                                                          {"llama", ReadLlama},
                                                                          {"mixtral", ReadMixtral},
                                                                          {"olmoe", ReadOlmoe},
                                                                          {"qwen3", ReadQwen3},
                                                                          {"qwen3_moe", ReadQwen3Moe}};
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
