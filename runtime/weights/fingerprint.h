// Tells cheaply whether two hosts see the same checkpoint.
#pragma once

#include <string>

#include "core/safetensors.h"

namespace moiety {

// Covers config.json, every tensor's name, type and shape, and a few bytes from some hundreds of them: enough to tell
// two training steps apart, without every rank reading the whole checkpoint.
StatusOr<std::string> Fingerprint(const std::string& folder, const TensorSet& checkpoint);

}  // namespace moiety
