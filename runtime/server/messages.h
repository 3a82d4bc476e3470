// Between engine.proto and the engine's own types.
#pragma once

#include <vector>

#include "moiety/v1/engine.pb.h"
#include "runtime/engine/engine.h"

namespace moiety {

// One request for each prompt. It refuses only what would make the copies large; Validate does the rest.
StatusOr<std::vector<Request>> RequestsOf(const v1::GenerateRequest& message, int most_prompts);

void Fill(const Output& output, v1::Output& message);
void Fill(const Engine& engine, v1::StatusResponse& message);

}  // namespace moiety
