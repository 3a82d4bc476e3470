// Llama: grouped-query attention and a dense MLP in every layer.
#include "runtime/models/families.h"

namespace moiety {

ModelConfig ReadLlama(ConfigReader& reader) {
  ModelConfig config = ReadBasics(reader);
  MlpConfig mlp = ReadMlp(reader);
  mlp.bias = reader.Flag("mlp_bias", false);
  SetEveryLayer(config, {ReadGqa(reader, config, {}), mlp});
  return config;
}

}  // namespace moiety
