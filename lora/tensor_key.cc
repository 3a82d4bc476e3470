#include "lora/tensor_key.h"

#include "core/names.h"

namespace moiety {
namespace {

constexpr size_t kNowhere = std::string_view::npos;

bool RemoveSuffix(std::string_view& text, std::string_view suffix) {
  if (!text.ends_with(suffix)) return false;
  text.remove_suffix(suffix.size());
  return true;
}

// `rest` is "lora_A.weight", "lora_B.default.bias", "lora_embedding_A" or the like.
StatusOr<TensorKey> ParseFactor(std::string_view module, std::string_view rest) {
  const bool bias = RemoveSuffix(rest, ".bias");
  if (!bias) RemoveSuffix(rest, ".weight");
  const size_t dot = rest.find('.');
  const std::string_view factor = rest.substr(0, dot);
  TensorKey key = {.module = std::string(module), .embedding = factor.starts_with("lora_embedding_")};
  if (dot != kNowhere) key.adapter = rest.substr(dot + 1);
  if (factor == "lora_magnitude_vector") {
    return Invalid("belongs to DoRA (use_dora), which is not applied; merge the adapter into the model");
  }
  if (factor == "lora_B" && bias) {
    key.role = TensorKey::Role::kBias;
  } else if (!bias && (factor == "lora_A" || factor == "lora_embedding_A")) {
    key.role = TensorKey::Role::kA;
  } else if (!bias && (factor == "lora_B" || factor == "lora_embedding_B")) {
    key.role = TensorKey::Role::kB;
  }
  if (key.role == TensorKey::Role::kWhole || key.adapter.find('.') != kNowhere) {
    return Invalid("is neither lora_A nor lora_B; only plain LoRA is applied");
  }
  return key;
}

}  // namespace

StatusOr<TensorKey> ParseTensorKey(const std::string& name) {
  const std::string stripped = StripWrappers(name);
  const std::string_view path = stripped;
  if (const size_t at = path.find(".lora_"); at != kNowhere) {
    return ParseFactor(path.substr(0, at), path.substr(at + 1));
  }
  const size_t dot = path.rfind('.');
  if (dot == kNowhere) return TensorKey{.module = stripped};
  std::string_view module = WithoutBaseLayer(path.substr(0, dot));
  TensorKey key = {.leaf = std::string(path.substr(dot + 1))};
  constexpr std::string_view kSaved = ".modules_to_save.";
  if (const size_t at = module.find(kSaved); at != kNowhere) {
    key.adapter = module.substr(at + kSaved.size());
    module = module.substr(0, at);
    key.copy = TensorKey::Copy::kTrained;
  } else if (RemoveSuffix(module, ".modules_to_save")) {
    key.copy = TensorKey::Copy::kTrained;
  } else if (RemoveSuffix(module, ".original_module")) {
    key.copy = TensorKey::Copy::kOriginal;
  }
  key.module = module;
  return key;
}

std::string_view WithoutBaseLayer(std::string_view module) {
  while (RemoveSuffix(module, ".base_layer")) {
  }
  return module;
}

}  // namespace moiety
