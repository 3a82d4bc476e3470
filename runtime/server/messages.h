// Copies the engine's outputs and status into the messages of engine.proto.
#pragma once

#include "moiety/v1/engine.pb.h"
#include "runtime/engine/engine.h"

namespace moiety {

void Fill(const Output& output, v1::Output& message);
void Fill(const Engine& engine, v1::StatusResponse& message);

}  // namespace moiety
