// The gRPC service Weights, which rank 0 serves: it turns calls about pushes and adapters into calls of the
// coordinator.
#pragma once

#include <memory>

namespace grpc {
class Service;
}  // namespace grpc

namespace moiety {

namespace v1 {
class StatusResponse;
}  // namespace v1

class Access;
class PushCoordinator;

// The arguments must outlive it.
std::unique_ptr<grpc::Service> MakeWeightsService(PushCoordinator& pushes, const Access& access);

void AddOpenPushes(const PushCoordinator& pushes, v1::StatusResponse& status);

}  // namespace moiety
