// The gRPC service moiety.v1.Balance: reads expert loads and the expert map, and moves experts on request.
#pragma once

#include <grpcpp/impl/service_type.h>

#include <memory>

#include "runtime/balance/balancer.h"
#include "runtime/server/access.h"

namespace moiety {

std::unique_ptr<grpc::Service> MakeBalanceService(Balancer& balancer, const Access& access);

}  // namespace moiety
