// --speculative-config, which takes vLLM's JSON object.
#pragma once

#include <string_view>

#include "core/status.h"
#include "runtime/options/options.h"

namespace moiety {

// Sets the options for drafting from the flag's text.
Status ReadSpeculativeConfig(std::string_view text, EngineOptions& options);

}  // namespace moiety
