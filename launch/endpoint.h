// Which address each host of a job listens on. The first host takes requests and pushes there, and the others pushes.
#pragma once

#include <string>

#include "core/status.h"
#include "parallel/world.h"
#include "runtime/server/server_options.h"

namespace moiety {

// Collective. Returns `options` with this host's own address and port. `interface` is the value of --interface, or "".
StatusOr<ServerOptions> EndpointOfHost(ServerOptions options, const std::string& interface, World& world);

}  // namespace moiety
