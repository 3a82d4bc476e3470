// Mistral: Llama with one sliding window for all layers.
#include "runtime/models/families.h"

namespace moiety {

ModelConfig ReadMistral(ConfigReader& reader) {
  constexpr int kDefaultWindow = 4096;
  ModelConfig config = ReadBasics(reader);
  GqaConfig attention = ReadGqa(reader, config, {.kv_heads = 8});
  for (const char* key : {"attention_bias", "mlp_bias"})
    reader.Require(!reader.Flag(key, false), key, "Mistral has no biases");
  reader.Require(!reader.Has("layer_types"), "layer_types", "that makes it a Ministral, which is not supported");
  attention.window = reader.IsNull("sliding_window") ? 0 : reader.Count("sliding_window", kDefaultWindow);
  SetEveryLayer(config, {attention, ReadMlp(reader)});
  return config;
}

}  // namespace moiety
