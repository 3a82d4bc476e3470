#include "runtime/server/balance_service.h"

#include "eplb/expert_map.h"
#include "eplb/loads_csv.h"
#include "moiety/v1/balance.grpc.pb.h"

namespace moiety {
namespace {

class BalanceService final : public v1::Balance::Service {
 public:
  BalanceService(Balancer& balancer, const Access& access) : balancer_(balancer), access_(access) {}

  grpc::Status Rebalance(grpc::ServerContext* context, const v1::RebalanceRequest* /*request*/,
                         v1::RebalanceResponse* response) override {
    if (grpc::Status status = access_.CheckInstance(*context); !status.ok()) return status;
    const StatusOr<RebalanceResult> result = balancer_.Rebalance();
    if (!result.ok()) return ToGrpc(result.status());
    response->set_experts_moved(result->experts_moved);
    response->set_imbalance_before(result->imbalance_before);
    response->set_imbalance_after(result->imbalance_after);
    return grpc::Status::OK;
  }

  grpc::Status ExpertLoads(grpc::ServerContext* context, const v1::ExpertLoadsRequest* /*request*/,
                           v1::ExpertLoadsResponse* response) override {
    if (grpc::Status status = access_.CheckInstance(*context); !status.ok()) return status;
    const StatusOr<LoadsSnapshot> snapshot = balancer_.CurrentLoads();
    if (!snapshot.ok()) return ToGrpc(snapshot.status());
    for (const std::vector<double>& loads : snapshot->loads) {
      v1::LayerLoads& layer = *response->add_layers();
      for (const double load : loads) layer.add_tokens(static_cast<int64_t>(load));
    }
    response->set_steps(snapshot->steps);
    response->set_imbalance(snapshot->imbalance);
    response->set_csv(FormatLoadsCsv(snapshot->loads));
    return grpc::Status::OK;
  }

  grpc::Status ExpertMap(grpc::ServerContext* context, const v1::ExpertMapRequest* /*request*/,
                         v1::ExpertMapResponse* response) override {
    if (grpc::Status status = access_.CheckInstance(*context); !status.ok()) return status;
    const StatusOr<Placement> placement = balancer_.CurrentMap();
    if (!placement.ok()) return ToGrpc(placement.status());
    for (const std::vector<int32_t>& experts : placement->layers) {
      response->add_layers()->mutable_experts()->Add(experts.begin(), experts.end());
    }
    response->set_ranks(placement->ranks);
    response->set_experts_moved(balancer_.experts_moved());
    response->set_json(FormatExpertMap(*placement));
    return grpc::Status::OK;
  }

 private:
  Balancer& balancer_;
  const Access& access_;
};

}  // namespace

std::unique_ptr<grpc::Service> MakeBalanceService(Balancer& balancer, const Access& access) {
  return std::make_unique<BalanceService>(balancer, access);
}

}  // namespace moiety
