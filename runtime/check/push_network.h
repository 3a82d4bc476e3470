// The part of `moiety check` that tries the network that pushes use. Every host listens where `moiety serve` would, and
// each other host stands in for a trainer: it looks up the address that the engine would announce, connects, and sends
// known data over TCP.
#pragma once

#include "runtime/check/trial.h"

namespace moiety {

// Collective. `host` is the address for this host to listen on, and `chosen` says that --interface gave it.
void CheckPushNetwork(const CheckContext& context, const std::string& host, bool chosen);

}  // namespace moiety
