// Parses the name of an adapter's tensor into the module that it belongs to and the part that it plays there.
#pragma once

#include <string>

#include "core/status.h"

namespace moiety {

struct TensorKey {
  enum class Role { kA, kB, kBias, kWhole };  // A whole tensor is no LoRA factor, but one of the module's own.
  // PEFT wraps a module in modules_to_save, and may write both the wrapper's trained copy and its untouched original.
  enum class Copy { kPlain, kTrained, kOriginal };

  Role role = Role::kWhole;
  Copy copy = Copy::kPlain;
  std::string module;      // Without trainers' wrappers. A factor keeps "base_layer", which tells fused experts apart.
  std::string leaf;        // The last segment of a whole tensor's name, such as "weight".
  std::string adapter;     // The adapter's own name, which is in a state dict but not in a saved file.
  bool embedding = false;  // lora_embedding_A or _B.
};

// An error is worded to follow the tensor's name.
StatusOr<TensorKey> ParseTensorKey(const std::string& name);

// Removes every ".base_layer" from the end of a module's path.
std::string_view WithoutBaseLayer(std::string_view module);

}  // namespace moiety
