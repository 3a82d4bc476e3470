// Checks that the config.json that comes with a push describes the same computation as the one that the engine runs.
// Weights alone cannot show a changed rope, epsilon or top-k.
#pragma once

#include <string>
#include <string_view>

#include "core/status.h"

namespace moiety {

// The config that an engine started with, as JSON text.
struct ServedConfig {
  std::string stored;     // The model folder's config.json.
  std::string effective;  // The same with --hf-overrides applied.
};

// Returns InvalidArgument, naming the keys that differ, if the JSON text `pushed` would compute other logits.
// Spellings, defaults, the dtype, quantisation, end tokens, the context length and the draft head make no difference.
// It may be called on any thread.
Status CheckSameComputation(const ServedConfig& served, std::string_view pushed);

}  // namespace moiety
