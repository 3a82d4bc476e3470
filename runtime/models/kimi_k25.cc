// Kimi K2.5 and K2.6: a wrapper around a vision tower and a Kimi K2, which is a DeepSeek-V3. Only the latter is served.
#include "runtime/models/families.h"

namespace moiety {
namespace {

constexpr int kKimiImageToken = 163605;
constexpr int kKimiVideoToken = 163840;

// The releases have "language_model.model.layers". transformers' wrapper has "model.language_model.layers" in memory,
// and 5.17 saves that as "language_model.model.blocks". A text model on its own has "model.layers". The renames reduce
// all to the last, and then add the released prefix.
void UseKimiNames(ModelConfig& config) {
  config.names = {.embedding = "language_model.model.embed_tokens",
                  .layers = "language_model.model.layers",
                  .final_norm = "language_model.model.norm",
                  .head = "language_model.lm_head"};
  config.renames = {{"model.vision_tower", "vision_tower"}, {"model.mm_projector", "mm_projector"},
                    {"model.language_model", "model"},      {"language_model", ""},
                    {"model.blocks", "model.layers"},       {"model", "language_model.model"},
                    {"lm_head", "language_model.lm_head"}};
}

}  // namespace

ModelConfig ReadKimiK25(ConfigReader& reader) {
  ConfigReader text = ReadTextSection(reader);
  text.OneOf("model_type", {"deepseek_v3", "kimi_k2"});
  ModelConfig config = ReadLikeDeepseekV3(text, {});
  UseKimiNames(config);
  config.draft = ReadDeepseekV3Draft(text, config);
  ReadWrapperKeys(reader, text, /*tied_by_default=*/true, config);
  config.vision = {.prefixes = {"vision_tower.", "mm_projector."},
                   .placeholder_token_ids = {reader.Count("media_placeholder_token_id", kKimiImageToken, 0),
                                             reader.Count("image_token_id", kKimiImageToken, 0),
                                             reader.Count("video_token_id", kKimiVideoToken, 0)}};
  return config;
}

}  // namespace moiety
