// The gRPC services of weights.proto. Their arguments must outlive them.
#pragma once

#include <memory>

namespace grpc {
class Service;
}  // namespace grpc

namespace moiety {

class Access;
class PushCoordinator;
class RankSync;

// On rank 0.
std::unique_ptr<grpc::Service> MakeWeightsService(PushCoordinator& pushes, const Access& access);

// On every host's leader, rank 0 included.
std::unique_ptr<grpc::Service> MakeStagingService(const RankSync& rank, const Access& access);

}  // namespace moiety
