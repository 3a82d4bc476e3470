// The gRPC service moiety.v1.Policy, with which a trainer finds out whether the engine computes what its model does.
#pragma once

#include <grpcpp/impl/service_type.h>

#include <memory>

#include "runtime/models/config_comparison.h"
#include "runtime/server/access.h"

namespace moiety {

class BaseSampler;

// The arguments must outlive the service.
std::unique_ptr<grpc::Service> MakePolicyService(const ServedConfig& config, BaseSampler& sampler,
                                                 const Access& access);

}  // namespace moiety
