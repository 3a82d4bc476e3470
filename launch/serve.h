// `moiety serve`: the engine behind gRPC, until a signal stops it.
#pragma once

#include "core/status.h"
#include "parallel/world.h"
#include "runtime/engine/options.h"
#include "runtime/server/server_options.h"

namespace moiety {

struct ServeOptions {
  ServerOptions server;
  int max_queued_requests = 65536;
};

// Collective.
Status RunServe(const ServeOptions& serve, const EngineOptions& options, World& world);

}  // namespace moiety
