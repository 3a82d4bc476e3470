#include "runtime/server/listener.h"

#include <grpcpp/generic/async_generic_service.h>
#include <grpcpp/health_check_service_interface.h>
#include <grpcpp/server.h>
#include <grpcpp/server_builder.h>
#include <unistd.h>

#include <chrono>
#include <map>
#include <optional>

#include "runtime/server/acceptor.h"
#include "runtime/server/access.h"
#include "runtime/server/addresses.h"
#include "runtime/server/credentials.h"
#include "runtime/server/interfaces.h"
#include "runtime/server/peer_users.h"

namespace moiety {
namespace {

using ConnectionSink = grpc::experimental::ExternalConnectionAcceptor;

// A client whose machine vanishes closes no socket, so keepalive pings have to detect it.
constexpr int kKeepaliveMilliseconds = 60'000;
constexpr int kClientPingMilliseconds = 1000;  // Clients may ping this often.
// Open MPI kills its ranks a second after it passes on SIGTERM.
constexpr auto kShutdownGrace = std::chrono::milliseconds(500);

// gRPC does not tell a CallGate who the peer is. So there is a gate for each kind of user, and each new connection is
// handed to gRPC through the sink that has the right one.
using SinksByUser = std::map<PeerUser, std::shared_ptr<ConnectionSink>>;

StatusOr<SinksByUser> AddSinks(grpc::ServerBuilder& builder, const ServerOptions& options, const Access& access) {
  using Type = grpc::ServerBuilder::experimental_type::ExternalConnectionType;
  SinksByUser sinks;
  for (const PeerUser user : {PeerUser::kEngineOwner, PeerUser::kAnother, PeerUser::kUnknown}) {
    const auto gate = [&access, user](const Access::Headers& headers, grpc_auth_context* connection) {
      return access.Admit(headers, user, connection);
    };
    ASSIGN_OR_RETURN(const auto credentials, GatedCredentials(options, gate));
    sinks[user] = builder.experimental().AddExternalConnectionAcceptor(Type::FROM_FD, credentials);
  }
  return sinks;
}

void HandToGrpc(const SinksByUser& sinks, const std::vector<Connection>& connections) {
  const std::vector<std::optional<uid_t>> uids = FindPeerUsers(connections);
  for (size_t i = 0; i < connections.size(); ++i) {
    PeerUser user = PeerUser::kUnknown;
    if (uids[i].has_value()) user = uids[i] == geteuid() ? PeerUser::kEngineOwner : PeerUser::kAnother;
    ConnectionSink::NewConnectionParameters parameters;
    parameters.fd = connections[i].socket;
    parameters.listener_fd = parameters.fd;  // Unused, but newer releases of gRPC refuse -1.
    sinks.at(user)->HandleNewConnection(&parameters);
  }
}

// gRPC reports credentials that it cannot use only for a port that it opens itself, so this starts an empty server.
Status TryCredentials(const std::shared_ptr<grpc::ServerCredentials>& credentials) {
  grpc::CallbackGenericService no_methods;
  grpc::ServerBuilder builder;
  builder.RegisterCallbackGenericService(&no_methods).AddListeningPort("127.0.0.1:0", credentials);
  if (builder.BuildAndStart() != nullptr) return OkStatus();
  return Invalid("cannot use TLS; check that --ssl-keyfile is the key of --ssl-certfile, and that every file is whole");
}

}  // namespace

Status Listener::Check(const ServerOptions& options) {
  const auto refuse = [](const auto&, grpc_auth_context*) { return grpc::Status::CANCELLED; };
  ASSIGN_OR_RETURN(const auto credentials, GatedCredentials(options, refuse));
  if (!options.ssl_certfile.empty()) RETURN_IF_ERROR(TryCredentials(credentials));
  return CheckCanListen(options.host, options.port);
}

StatusOr<std::unique_ptr<Listener>> Listener::Start(const ServerOptions& options, const Access& access,
                                                    const std::vector<grpc::Service*>& services) {
  grpc::EnableDefaultHealthCheckService(true);
  grpc::ServerBuilder builder;
  ASSIGN_OR_RETURN(const SinksByUser sinks, AddSinks(builder, options, access));
  builder.AddChannelArgument(GRPC_ARG_KEEPALIVE_TIME_MS, kKeepaliveMilliseconds);
  builder.AddChannelArgument(GRPC_ARG_KEEPALIVE_TIMEOUT_MS, kKeepaliveMilliseconds);
  builder.AddChannelArgument(GRPC_ARG_HTTP2_MAX_PINGS_WITHOUT_DATA, 0);
  builder.AddChannelArgument(GRPC_ARG_HTTP2_MIN_RECV_PING_INTERVAL_WITHOUT_DATA_MS, kClientPingMilliseconds);
  builder.SetMaxReceiveMessageSize(kMaxMessageBytes);
  for (grpc::Service* service : services) builder.RegisterService(service);
  std::unique_ptr<grpc::Server> server = builder.BuildAndStart();
  if (server == nullptr) return absl::InternalError("gRPC could not start its server");

  const auto hand_over = [sinks](const std::vector<Connection>& connections) { HandToGrpc(sinks, connections); };
  ASSIGN_OR_RETURN(auto acceptor, Acceptor::Start(options.host, options.port, Acceptor::Purpose::kClients, hand_over));
  std::string address = JoinHostPort(ReachableHost(options.host), acceptor->port());
  return std::make_unique<Listener>(std::move(server), std::move(acceptor), std::move(address));
}

Listener::Listener(std::unique_ptr<grpc::Server> server, std::unique_ptr<Acceptor> acceptor, std::string address)
    : server_(std::move(server)), acceptor_(std::move(acceptor)), address_(std::move(address)) {}

Listener::~Listener() {
  acceptor_.reset();
  server_->Shutdown(std::chrono::system_clock::now() + kShutdownGrace);
}

}  // namespace moiety
