// The gRPC service Staging, which receives the bytes of pushes. The first rank of every host serves it.
#pragma once

#include <memory>

namespace grpc {
class Service;
}  // namespace grpc

namespace moiety {

class Access;
class RankSync;

// The arguments must outlive it.
std::unique_ptr<grpc::Service> MakeStagingService(const RankSync& rank, const Access& access);

}  // namespace moiety
