#include "runtime/server/policy_service.h"

#include <string>
#include <vector>

#include "moiety/v1/policy.grpc.pb.h"
#include "runtime/policy/base_sampler.h"

namespace moiety {
namespace {

template <typename T>
std::string BytesOf(const std::vector<T>& values) {
  return {reinterpret_cast<const char*>(values.data()), values.size() * sizeof(T)};
}

std::vector<HostTensor> ReadTensors(const v1::SampleBaseRequest& request) {
  std::vector<HostTensor> tensors;
  tensors.reserve(request.tensors_size());
  for (const v1::TrainerTensor& tensor : request.tensors()) {
    tensors.push_back({.name = tensor.name(),
                       .dtype = tensor.integer() ? DType::kI64 : DType::kF32,
                       .shape = {tensor.shape().begin(), tensor.shape().end()}});
  }
  return tensors;
}

class PolicyService final : public v1::Policy::Service {
 public:
  PolicyService(const ServedConfig& config, BaseSampler& sampler, const Access& access)
      : config_(config), sampler_(sampler), access_(access) {}

  grpc::Status CheckConfig(grpc::ServerContext* context, const v1::CheckConfigRequest* request,
                           v1::CheckConfigResponse* /*response*/) override {
    return access_.Serve(*context, [&] { return CheckSameComputation(config_, request->config_json()); });
  }

  grpc::Status SampleBase(grpc::ServerContext* context, const v1::SampleBaseRequest* request,
                          v1::SampleBaseResponse* response) override {
    return access_.Serve(*context, [&]() -> Status {
      ASSIGN_OR_RETURN(const std::shared_ptr<const BaseSample> sample, sampler_.Current());
      ASSIGN_OR_RETURN(const PlacedSample placed,
                       PlaceSample(sampler_.table(), sampler_.plan(), *sample, ReadTensors(*request)));
      response->set_base_commit_id(sample->commit_id);
      response->mutable_counts()->Add(placed.counts.begin(), placed.counts.end());
      response->set_runs(BytesOf(placed.runs));
      response->set_lowest(BytesOf(placed.lowest));
      response->set_highest(BytesOf(placed.highest));
      for (const std::string& name : placed.absent) response->add_absent(name);
      return OkStatus();
    });
  }

 private:
  const ServedConfig& config_;
  BaseSampler& sampler_;
  const Access& access_;
};

}  // namespace

std::unique_ptr<grpc::Service> MakePolicyService(const ServedConfig& config, BaseSampler& sampler,
                                                 const Access& access) {
  return std::make_unique<PolicyService>(config, sampler, access);
}

}  // namespace moiety
