#include "runtime/server/listener.h"

#include <grpcpp/health_check_service_interface.h>
#include <grpcpp/security/server_credentials.h>
#include <grpcpp/server.h>
#include <grpcpp/server_builder.h>

#include <chrono>

#include "core/files.h"
#include "runtime/server/addresses.h"

namespace moiety {
namespace {

// A client whose machine vanishes closes no socket; pings find that out.
constexpr int kKeepaliveMilliseconds = 60'000;
constexpr int kClientPingMilliseconds = 1000;
// Open MPI kills its ranks a second after it passes on SIGTERM.
constexpr auto kShutdownGrace = std::chrono::milliseconds(500);

StatusOr<std::string> ReadPem(const char* flag, const std::string& path, const char* kind) {
  StatusOr<std::string> text = ReadFile(path);
  if (!text.ok()) return WithContext(text.status(), flag);
  if (text->find(absl::StrCat(kind, "-----")) == std::string::npos || text->find("ENCRYPTED ") != std::string::npos) {
    return Invalid(flag, ": ", path, " holds no unencrypted PEM ", kind);
  }
  return text;
}

StatusOr<std::shared_ptr<grpc::ServerCredentials>> Credentials(const ServerOptions& options) {
  if (options.ssl_certfile.empty() && options.ssl_keyfile.empty() && options.ssl_ca_certs.empty()) {
    return grpc::InsecureServerCredentials();
  }
  if (options.ssl_certfile.empty() || options.ssl_keyfile.empty()) {
    return Invalid("TLS needs both --ssl-certfile and --ssl-keyfile");
  }
  grpc::SslServerCredentialsOptions tls(GRPC_SSL_DONT_REQUEST_CLIENT_CERTIFICATE);
  auto& pair = tls.pem_key_cert_pairs.emplace_back();
  ASSIGN_OR_RETURN(pair.cert_chain, ReadPem("--ssl-certfile", options.ssl_certfile, "CERTIFICATE"));
  ASSIGN_OR_RETURN(pair.private_key, ReadPem("--ssl-keyfile", options.ssl_keyfile, "PRIVATE KEY"));
  if (!options.ssl_ca_certs.empty()) {
    ASSIGN_OR_RETURN(tls.pem_root_certs, ReadPem("--ssl-ca-certs", options.ssl_ca_certs, "CERTIFICATE"));
    tls.client_certificate_request = GRPC_SSL_REQUEST_AND_REQUIRE_CLIENT_CERTIFICATE_AND_VERIFY;
  }
  return grpc::SslServerCredentials(tls);
}

}  // namespace

Status Listener::Check(const ServerOptions& options) {
  RETURN_IF_ERROR(Credentials(options).status());
  return CheckCanListen(options.host, options.port);
}

StatusOr<std::unique_ptr<Listener>> Listener::Start(const ServerOptions& options,
                                                    const std::vector<grpc::Service*>& services) {
  RETURN_IF_ERROR(CheckCanListen(options.host, options.port));
  ASSIGN_OR_RETURN(const auto credentials, Credentials(options));
  grpc::EnableDefaultHealthCheckService(true);
  grpc::ServerBuilder builder;
  const std::string wanted = JoinHostPort(options.host, options.port);
  int port = 0;
  builder.AddListeningPort(wanted, credentials, &port);
  // With it, two engines would share a port in silence.
  builder.AddChannelArgument(GRPC_ARG_ALLOW_REUSEPORT, 0);
  builder.AddChannelArgument(GRPC_ARG_KEEPALIVE_TIME_MS, kKeepaliveMilliseconds);
  builder.AddChannelArgument(GRPC_ARG_KEEPALIVE_TIMEOUT_MS, kKeepaliveMilliseconds);
  builder.AddChannelArgument(GRPC_ARG_HTTP2_MAX_PINGS_WITHOUT_DATA, 0);
  builder.AddChannelArgument(GRPC_ARG_HTTP2_MIN_RECV_PING_INTERVAL_WITHOUT_DATA_MS, kClientPingMilliseconds);
  builder.SetMaxReceiveMessageSize(kMaxMessageBytes);
  for (grpc::Service* service : services) builder.RegisterService(service);
  std::unique_ptr<grpc::Server> server = builder.BuildAndStart();
  if (server == nullptr || port == 0) {
    return Invalid("cannot listen on ", wanted,
                   options.ssl_certfile.empty() ? "" : "; check that --ssl-keyfile is the key of --ssl-certfile");
  }
  return std::make_unique<Listener>(std::move(server), JoinHostPort(ReachableHost(options.host), port));
}

Listener::Listener(std::unique_ptr<grpc::Server> server, std::string address)
    : server_(std::move(server)), address_(std::move(address)) {}

Listener::~Listener() { server_->Shutdown(std::chrono::system_clock::now() + kShutdownGrace); }

}  // namespace moiety
