// Hands the typed cause of a failed push to the gRPC client.
#pragma once

#include <grpcpp/server_context.h>

#include <string>

#include "runtime/sync/error_reason.h"

namespace moiety {

// Puts the reason of `status`, if it has one, in the call's trailing metadata, and returns `status`.
inline Status ReportReason(grpc::ServerContext& context, Status status) {
  if (const std::string reason = ReasonOf(status); !reason.empty()) context.AddTrailingMetadata(kReasonKey, reason);
  return status;
}

}  // namespace moiety
