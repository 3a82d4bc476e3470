#include "launch/serve.h"

#include <grpcpp/ext/proto_server_reflection_plugin.h>
#include <sys/stat.h>
#include <unistd.h>

#include <absl/strings/str_format.h>

#include <array>
#include <climits>
#include <cstdlib>
#include <functional>
#include <random>

#include "core/files.h"
#include "core/log.h"
#include "core/same_file.h"
#include "launch/follow.h"
#include "launch/signals.h"
#include "runtime/metrics/metrics.h"
#include "runtime/rank/rank.h"
#include "runtime/server/addresses.h"
#include "runtime/server/balance_service.h"
#include "runtime/server/engine_service.h"
#include "runtime/server/listener.h"
#include "runtime/server/staging_service.h"
#include "runtime/server/weights_service.h"
#include "runtime/sync/coordinator.h"
#include "runtime/sync/rank_sync.h"

namespace moiety {
namespace {

// A longer file was not written as a ready file.
constexpr int kLongestAddress = 300;

std::string AgreeOnInstanceId(World& world) {
  std::random_device entropy;
  std::string id = absl::StrFormat("%08x%08x%08x%08x", entropy(), entropy(), entropy(), entropy());
  world.Broadcast(id);
  return id;
}

Status ClearReadyFile(const std::string& path) {
  if (path.empty()) return OkStatus();
  struct stat facts = {};
  if (stat(path.c_str(), &facts) == 0 && (!S_ISREG(facts.st_mode) || facts.st_size > kLongestAddress)) {
    return Invalid("--ready-file ", path, " exists and is not a ready file");
  }
  unlink(path.c_str());
  const std::string folder = path.substr(0, path.rfind('/') + 1) + ".";
  return access(folder.c_str(), W_OK) == 0 ? OkStatus() : ErrnoError("cannot write " + path);
}

// Another host's endpoint takes pushes alone, and is as widely reachable as the first.
ServerOptions OptionsForHost(ServerOptions options, const World& world) {
  if (world.rank() == 0) return options;
  options.port = 0;
  if (!IsLoopback(options.host).value_or(false)) options.host = "0.0.0.0";
  return options;
}

// Whatever can be refused before the model loads.
StatusOr<Access> Prepare(const ServerOptions& options, const World& world, const std::string& instance_id) {
  if (world.host_rank() != 0) return Access();
  StatusOr<Access> access = Access::Load(options, instance_id);
  if (world.rank() == 0) {
    const std::string& ready = options.ready_file;
    if (!ready.empty() && (SameFile(ready, options.api_key_file) || SameFile(ready, options.admin_key_file))) {
      return Invalid("--ready-file ", ready, " is a key file");
    }
    RETURN_IF_ERROR(ClearReadyFile(ready));
  }
  RETURN_IF_ERROR(access.status());
  RETURN_IF_ERROR(Listener::Check(options));
  return access;
}

Status CheckMetrics(const ServeOptions& serve, const Access& access) {
  if (serve.metrics_port < 0) return OkStatus();
  if (serve.metrics_port > 0 && serve.metrics_port == serve.server.port) {
    return Invalid("--metrics-port and --port are both ", serve.metrics_port, "; they must differ");
  }
  if (!serve.server.ssl_certfile.empty() && !serve.server.insecure && !IsLoopback(serve.metrics_host).value_or(true)) {
    return Invalid("metrics never use TLS, and other machines can reach --metrics-host ", serve.metrics_host,
                   "; keep them on loopback, or pass --insecure");
  }
  return Metrics::Check(serve.metrics_host, serve.metrics_port, access, serve.server.insecure);
}

EngineFacts FactsOf(Worker& worker) {
  std::array<char, PATH_MAX> resolved = {};
  const std::string& model = worker.options().model;
  return {.version = MOIETY_VERSION,
          .model = realpath(model.c_str(), resolved.data()) != nullptr ? resolved.data() : model,
          .device = worker.backend().device().is_gpu() ? "cuda" : "cpu",
          .ranks = worker.world().size()};
}

// `addresses` has an entry for each rank, which is empty unless it leads a host.
Status Lead(const ServeOptions& serve, Rank& rank, const Access& access, grpc::Service& staging,
            std::vector<std::string> addresses) {
  Worker& worker = *rank.worker;
  ASSIGN_OR_RETURN(const auto leader, Leader::Start(rank, serve.max_queued_requests));
  Engine& engine = *leader->engine;
  Metrics metrics(*leader);
  PushCoordinator pushes(worker, engine, *leader->adapters, *leader->balancer);
  pushes.SetObserver([&metrics](const PushRequest& push, const StatusOr<Committed>& outcome) {
    metrics.NotePush(push.target.base, outcome);
  });
  const auto generation = MakeEngineService(engine, access, FactsOf(worker), std::bind_front(&Metrics::Time, &metrics));
  const auto weights = MakeWeightsService(pushes, access);
  const auto balance = MakeBalanceService(*leader->balancer, access);
  ASSIGN_OR_RETURN(const auto listener,
                   Listener::Start(serve.server, {generation.get(), weights.get(), &staging, balance.get()}));
  addresses[0] = listener->address();
  for (size_t i = 0; i < addresses.size(); ++i) addresses[i] = addresses[worker.world().host_leaders()[i]];
  pushes.SetAddresses(addresses);

  const SignalWatch watch([&engine](const char* signal) {
    LogInfo("stopping on ", signal);
    engine.Stop();
  });
  const std::string& ready = serve.server.ready_file;
  Status announced =
      serve.metrics_port < 0 ? OkStatus() : metrics.Expose(serve.metrics_host, serve.metrics_port, access);
  if (announced.ok() && !ready.empty()) announced = WriteFileAtomically(ready, listener->address() + "\n");
  if (announced.ok()) {
    LogInfo("serving on ", listener->address());
  } else {
    engine.Stop();  // Run still answers the calls that have come in.
  }
  engine.Run();
  if (!ready.empty()) unlink(ready.c_str());
  return announced;
}

}  // namespace

Status RunServe(const ServeOptions& serve, const EngineOptions& options, World& world) {
  grpc::reflection::InitProtoReflectionServerBuilderPlugin();
  const ServerOptions local = OptionsForHost(serve.server, world);
  const StatusOr<Access> access = Prepare(local, world, AgreeOnInstanceId(world));
  RETURN_IF_ERROR(world.Agree(access.status()));
  RETURN_IF_ERROR(world.Agree(world.rank() == 0 ? CheckMetrics(serve, *access) : OkStatus()));
  if (world.host_size() < world.size() && IsLoopback(local.host).value_or(false)) {
    LogWarning(
        "every host listens on its own loopback, so a push cannot reach them all; pass --host and keys for that");
  }

  ASSIGN_OR_RETURN(Rank rank, Rank::Load(options, world));
  RankSync sync(*rank.worker, *rank.adapters);
  RETURN_IF_ERROR(rank.worker->Start());

  const std::unique_ptr<grpc::Service> staging = MakeStagingService(sync, *access);
  StatusOr<std::unique_ptr<Listener>> endpoint = std::unique_ptr<Listener>();
  if (world.host_rank() == 0 && world.rank() != 0) endpoint = Listener::Start(local, {staging.get()});
  RETURN_IF_ERROR(world.Agree(endpoint.status()));
  std::vector<std::string> addresses = world.Gather(*endpoint == nullptr ? "" : (*endpoint)->address());
  if (world.rank() == 0) return Lead(serve, rank, *access, *staging, std::move(addresses));
  FollowLeader(*rank.worker);
  return OkStatus();
}

}  // namespace moiety
