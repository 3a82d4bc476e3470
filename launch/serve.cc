#include "launch/serve.h"

#include <grpcpp/ext/proto_server_reflection_plugin.h>

#include <absl/strings/ascii.h>
#include <absl/strings/str_format.h>

#include <algorithm>
#include <array>
#include <climits>
#include <cstdlib>
#include <functional>
#include <random>

#include "core/log.h"
#include "core/same_file.h"
#include "launch/endpoint.h"
#include "launch/follow.h"
#include "launch/ready_file.h"
#include "launch/signals.h"
#include "runtime/batch/provenance.h"
#include "runtime/metrics/metrics.h"
#include "runtime/metrics/metrics_server.h"
#include "runtime/policy/base_sampler.h"
#include "runtime/rank/rank.h"
#include "runtime/server/acceptor.h"
#include "runtime/server/addresses.h"
#include "runtime/server/balance_service.h"
#include "runtime/server/engine_service.h"
#include "runtime/server/listener.h"
#include "runtime/server/policy_service.h"
#include "runtime/server/staging_service.h"
#include "runtime/server/weights_service.h"
#include "runtime/sync/coordinator.h"
#include "runtime/sync/rank_sync.h"
#include "runtime/weights/formats.h"

namespace moiety {
namespace {

std::string AgreeOnInstanceId(World& world) {
  std::random_device entropy;
  std::string id = absl::StrFormat("%08x%08x%08x%08x", entropy(), entropy(), entropy(), entropy());
  world.Broadcast(id);
  return id;
}

// Null if there is no --ready-file, and on every rank but the first.
StatusOr<std::unique_ptr<ReadyFile>> ClaimReadyFile(const ServerOptions& options, const World& world,
                                                    const std::string& instance_id) {
  const std::string& path = options.ready_file;
  if (world.rank() != 0 || path.empty()) return std::unique_ptr<ReadyFile>();
  if (SameFile(path, options.api_key_file) || SameFile(path, options.admin_key_file)) {
    return Invalid("--ready-file ", path, " is a key file");
  }
  return ReadyFile::Claim(path, instance_id);
}

// Reads the keys and tries this host's endpoint, so that a bad flag is refused before the model loads.
StatusOr<Access> PrepareEndpoint(const ServerOptions& options, const World& world, const std::string& instance_id) {
  if (world.host_rank() != 0) return Access();
  ASSIGN_OR_RETURN(Access access, Access::Load(options, instance_id));
  RETURN_IF_ERROR(Listener::Check(options));
  return access;
}

Status CheckMetrics(const ServeOptions& serve, const Access& access) {
  if (serve.metrics_port < 0) return OkStatus();
  if (serve.metrics_port > 0 && serve.metrics_port == serve.server.port) {
    return Invalid("--metrics-port and --port are both ", serve.metrics_port, "; they must differ");
  }
  ASSIGN_OR_RETURN(const bool loopback, IsLoopback(serve.metrics_host, "--metrics-"));
  const bool exposed = !loopback && !serve.server.insecure;
  if (exposed && !serve.server.ssl_certfile.empty()) {
    return Invalid("metrics never use TLS, and other machines can reach --metrics-host ", serve.metrics_host,
                   "; keep them on loopback, or pass --insecure");
  }
  if (exposed && access.MayGenerate("")) {
    return Invalid("other machines can reach --metrics-host ", serve.metrics_host,
                   "; pass --api-key-file, or --insecure");
  }
  return CheckCanListen(serve.metrics_host, serve.metrics_port, "--metrics-");
}

std::string CoarsestWeightFormat(Worker& worker) {
  WeightFormat coarsest = WeightFormat::kPlain;
  for (const Storage& storage : worker.parameters().storages()) coarsest = std::max(coarsest, storage.weight.format());
  if (coarsest != WeightFormat::kPlain) return absl::AsciiStrToLower(NameOf(coarsest));
  return worker.weight_dtype() == DType::kF32 ? "float32" : "bfloat16";
}

EngineFacts FactsOf(Worker& worker) {
  std::array<char, PATH_MAX> resolved = {};
  const std::string& model = worker.options().model;
  return {.version = MOIETY_VERSION,
          .model = realpath(model.c_str(), resolved.data()) != nullptr ? resolved.data() : model,
          .device = worker.backend().device().is_gpu() ? "cuda" : "cpu",
          .ranks = worker.world().size()};
}

int CountApiFields() {
  int fields = 0;
  for (const char* name : {"balance", "engine", "policy", "weights"}) {
    const auto* file =
        google::protobuf::DescriptorPool::generated_pool()->FindFileByName(absl::StrCat("moiety/v1/", name, ".proto"));
    for (int i = 0; i < file->message_type_count(); ++i) fields += file->message_type(i)->field_count();
  }
  return fields;
}

// The rest of a Status reply that never changes.
v1::StatusResponse FixedStatus(Rank& rank, const Provenance& provenance) {
  v1::StatusResponse status;
  status.set_api_fields(CountApiFields());
  status.set_weight_format(CoarsestWeightFormat(*rank.worker));
  status.set_max_loras(rank.adapters->slots());
  status.set_max_lora_rank(rank.adapters->max_lora_rank());
  status.set_max_cpu_loras(rank.adapters->host_limits().names);
  for (const auto& [key, value] : provenance.StartedWith()) (*status.mutable_started_with())[key] = value;
  return status;
}

// Rank 0's part: serves until a signal arrives. `addresses` has an entry for each rank: the address of its endpoint if
// it is the first rank of a further host, and otherwise empty.
Status Lead(const ServeOptions& serve, const ServerOptions& local, Rank& rank, const Provenance& provenance,
            const Access& access, grpc::Service& staging, std::vector<std::string> addresses,
            std::unique_ptr<ReadyFile> ready) {
  Worker& worker = *rank.worker;
  ASSIGN_OR_RETURN(const auto leader, Leader::Start(rank, serve.max_queued_requests));
  Engine& engine = *leader->engine;
  Metrics metrics(*leader);
  PushCoordinator pushes(worker, engine, *leader->adapters, *leader->balancer);
  pushes.SetObserver([&metrics](const PushRequest& push, const StatusOr<Committed>& outcome) {
    metrics.NotePush(push.target.base, outcome);
  });
  EngineFacts facts = FactsOf(worker);
  facts.add_status = [&pushes, fixed = FixedStatus(rank, provenance)](v1::StatusResponse& status) {
    AddOpenPushes(pushes, status);
    status.MergeFrom(fixed);
  };
  const auto generation =
      MakeEngineService(engine, access, std::move(facts), std::bind_front(&Metrics::Time, &metrics));
  const auto weights = MakeWeightsService(pushes, access);
  const auto balance = MakeBalanceService(*leader->balancer, access);
  BaseSampler sampler(pushes.context());
  const auto policy = MakePolicyService(worker.served_config(), sampler, access);
  ASSIGN_OR_RETURN(
      const auto listener,
      Listener::Start(local, access, {generation.get(), weights.get(), &staging, balance.get(), policy.get()}));
  addresses[0] = listener->address();
  for (size_t i = 0; i < addresses.size(); ++i) addresses[i] = addresses[worker.world().host_leaders()[i]];
  pushes.SetAddresses(addresses);

  const SignalWatch watch([&engine](const char* signal) {
    LogInfo("stopping on ", signal);
    engine.Stop();
  });
  StatusOr<std::unique_ptr<MetricsServer>> metrics_server = std::unique_ptr<MetricsServer>();
  if (serve.metrics_port >= 0) {
    metrics_server =
        MetricsServer::Start(serve.metrics_host, serve.metrics_port, access, [&metrics] { return metrics.Scrape(); });
  }
  Status announced = metrics_server.status();
  if (announced.ok() && ready != nullptr) announced = ready->Announce(listener->address());
  if (announced.ok()) {
    LogInfo("serving on ", listener->address());
  } else {
    engine.Stop();  // Run still answers the calls that have come in.
  }
  engine.Run();
  ready.reset();  // At once, since mpirun may kill this rank before the listener has shut down.
  return announced;
}

}  // namespace

Status RunServe(const ServeOptions& serve, const EngineOptions& options, World& world) {
  RaiseDescriptorLimit();
  grpc::reflection::InitProtoReflectionServerBuilderPlugin();
  ASSIGN_OR_RETURN(const ServerOptions local, EndpointOfHost(serve.server, serve.interface, world));
  const std::string instance_id = AgreeOnInstanceId(world);
  StatusOr<std::unique_ptr<ReadyFile>> ready = ClaimReadyFile(local, world, instance_id);
  RETURN_IF_ERROR(world.Agree(ready.status()));
  const StatusOr<Access> access = PrepareEndpoint(local, world, instance_id);
  RETURN_IF_ERROR(world.Agree(access.status()));
  RETURN_IF_ERROR(world.Agree(world.rank() == 0 ? CheckMetrics(serve, *access) : OkStatus()));

  ASSIGN_OR_RETURN(Rank rank, Rank::Load(options, world));
  ASSIGN_OR_RETURN(const Provenance provenance, Provenance::Gather(*rank.worker));
  RankSync sync(*rank.worker, *rank.adapters);
  AddSampleCommands(*rank.worker);
  RETURN_IF_ERROR(rank.worker->Start());

  const std::unique_ptr<grpc::Service> staging = MakeStagingService(sync, *access);
  StatusOr<std::unique_ptr<Listener>> endpoint = std::unique_ptr<Listener>();
  if (world.host_rank() == 0 && world.rank() != 0) endpoint = Listener::Start(local, *access, {staging.get()});
  RETURN_IF_ERROR(world.Agree(endpoint.status()));
  std::vector<std::string> addresses = world.Gather(*endpoint == nullptr ? "" : (*endpoint)->address());
  if (world.rank() == 0) {
    return Lead(serve, local, rank, provenance, *access, *staging, std::move(addresses), *std::move(ready));
  }
  FollowLeader(*rank.worker);
  return OkStatus();
}

}  // namespace moiety
