// A server's credentials, with or without TLS, that check the headers of every call.
#pragma once

#include <grpcpp/security/server_credentials.h>

#include <functional>
#include <memory>

#include "runtime/server/access.h"

namespace moiety {

// gRPC runs this on the headers of each call, and ends the call without reading its message if it fails. It must not
// block.
using CallGate = std::function<grpc::Status(const Access::Headers& headers, grpc_auth_context* connection)>;

StatusOr<std::shared_ptr<grpc::ServerCredentials>> GatedCredentials(const ServerOptions& options, CallGate gate);

}  // namespace moiety
