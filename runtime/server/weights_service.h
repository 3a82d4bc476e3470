// The gRPC service Weights, on rank 0.
#pragma once

#include <memory>

namespace grpc {
class Service;
}  // namespace grpc

namespace moiety {

class Access;
class PushCoordinator;

// The arguments must outlive it.
std::unique_ptr<grpc::Service> MakeWeightsService(PushCoordinator& pushes, const Access& access);

}  // namespace moiety
