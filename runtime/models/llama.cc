#include "runtime/models/families.h"

namespace moiety {

ModelConfig ReadLlama(ConfigReader& reader) {
  ModelConfig config = ReadGroupedQueryModel(reader, {});
  config.mlp_bias = reader.Flag("mlp_bias", false);
  return config;
}

}  // namespace moiety
