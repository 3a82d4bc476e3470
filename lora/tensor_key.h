// What the name of an adapter's tensor says.
#pragma once

#include <string>

#include "core/status.h"

namespace moiety {

struct TensorKey {
  enum class Role { kA, kB, kBias, kWhole };

  Role role = Role::kWhole;
  std::string module;      // Without wrappers. PEFT's nested "base_layer" stays for factors.
  std::string leaf;        // Of a whole tensor, such as "weight".
  std::string adapter;     // The adapter's own name, which a state dict has and a saved file has not.
  bool embedding = false;  // lora_embedding_A or _B.
};

// The error leaves out the name.
StatusOr<TensorKey> ParseTensorKey(const std::string& name);

// Without any ".base_layer" at its end.
std::string_view WithoutBaseLayer(std::string_view module);

}  // namespace moiety
