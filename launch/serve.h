// `moiety serve`: the engine behind gRPC, until a signal stops it.
#pragma once

#include <string>

#include "core/status.h"
#include "parallel/world.h"
#include "runtime/options/options.h"
#include "runtime/server/server_options.h"

namespace moiety {

struct ServeOptions {
  ServerOptions server;
  std::string interface;  // See EndpointOfHost.
  int max_queued_requests = 65536;
  std::string metrics_host = "127.0.0.1";
  int metrics_port = -1;  // 0 picks a free one, and -1 is off.
};

// Every rank calls this.
Status RunServe(const ServeOptions& serve, const EngineOptions& options, World& world);

}  // namespace moiety
