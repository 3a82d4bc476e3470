#include "runtime/metrics/metrics_server.h"

#include <microhttpd.h>
#include <unistd.h>

#include <string_view>
#include <vector>

#include "core/log.h"
#include "runtime/server/acceptor.h"
#include "runtime/server/access.h"
#include "runtime/server/interfaces.h"

namespace moiety {
namespace {

constexpr int kMostConnections = 64;
constexpr unsigned kIdleSeconds = 10;

// The password of HTTP basic authentication, or "".
std::string OfferedKey(MHD_Connection* connection) {
  char* password = nullptr;
  MHD_free(MHD_basic_auth_get_username_password(connection, &password));
  std::string key = password == nullptr ? "" : password;
  MHD_free(password);
  return key;
}

MHD_Result Reply(MHD_Connection* connection, unsigned status, std::string body) {
  MHD_Response* response = MHD_create_response_from_buffer(body.size(), body.data(), MHD_RESPMEM_MUST_COPY);
  if (response == nullptr) return MHD_NO;
  MHD_add_response_header(response, MHD_HTTP_HEADER_CONTENT_TYPE, "text/plain; version=0.0.4; charset=utf-8");
  if (status == MHD_HTTP_UNAUTHORIZED) {
    MHD_add_response_header(response, MHD_HTTP_HEADER_WWW_AUTHENTICATE, "Basic realm=\"moiety\"");
  }
  const MHD_Result queued = MHD_queue_response(connection, status, response);
  MHD_destroy_response(response);
  return queued;
}

}  // namespace

struct MetricsServer::Handler {
  static void CountClosed(void* self, MHD_Connection* /*connection*/, void** /*state*/,
                          MHD_ConnectionNotificationCode event) {
    if (event == MHD_CONNECTION_NOTIFY_CLOSED) --static_cast<MetricsServer*>(self)->connections_;
  }

  // libmicrohttpd calls this as soon as it has a request's headers. Replying then means that no body is ever read.
  static MHD_Result Answer(void* self, MHD_Connection* connection, const char* path, const char* method,
                           const char* /*version*/, const char* /*body*/, size_t* /*body_size*/, void** /*state*/) {
    const MetricsServer& server = *static_cast<MetricsServer*>(self);
    if (std::string_view(path) != "/metrics") return Reply(connection, MHD_HTTP_NOT_FOUND, "Try /metrics.\n");
    if (std::string_view(method) != MHD_HTTP_METHOD_GET) {
      return Reply(connection, MHD_HTTP_METHOD_NOT_ALLOWED, "Use GET.\n");
    }
    if (!server.access_.MayGenerate(OfferedKey(connection))) {
      return Reply(connection, MHD_HTTP_UNAUTHORIZED, "Send the API key as the password of basic authentication.\n");
    }
    return Reply(connection, MHD_HTTP_OK, server.scrape_());
  }
};

StatusOr<std::unique_ptr<MetricsServer>> MetricsServer::Start(const std::string& host, int port, const Access& access,
                                                              Scrape scrape) {
  auto server = std::make_unique<MetricsServer>(access, std::move(scrape));
  server->daemon_ =
      MHD_start_daemon(MHD_USE_POLL_INTERNAL_THREAD | MHD_USE_NO_LISTEN_SOCKET | MHD_USE_ITC, 0, nullptr, nullptr,
                       &Handler::Answer, server.get(), MHD_OPTION_NOTIFY_CONNECTION, &Handler::CountClosed,
                       server.get(), MHD_OPTION_CONNECTION_TIMEOUT, kIdleSeconds, MHD_OPTION_END);
  if (server->daemon_ == nullptr) return ErrnoError("cannot start the metrics server");
  const auto hand_over = [self = server.get()](const std::vector<Connection>& connections) {
    for (const Connection& connection : connections) self->Add(connection);
  };
  ASSIGN_OR_RETURN(server->acceptor_, Acceptor::Start(host, port, Acceptor::Purpose::kMetrics, hand_over));
  LogInfo("metrics on http://", JoinHostPort(ReachableHost(host), server->acceptor_->port()), "/metrics");
  return server;
}

MetricsServer::MetricsServer(const Access& access, Scrape scrape) : access_(access), scrape_(std::move(scrape)) {}

// The connections are counted here because libmicrohttpd 0.9.75 hangs once added connections reach its own limit.
void MetricsServer::Add(const Connection& connection) {
  if (connections_ >= kMostConnections) {
    close(connection.socket);
  } else if (MHD_add_connection(daemon_, connection.socket, &connection.peer.any, connection.peer.size()) == MHD_YES) {
    ++connections_;
  }
}

MetricsServer::~MetricsServer() {
  acceptor_.reset();
  if (daemon_ != nullptr) MHD_stop_daemon(daemon_);
}

}  // namespace moiety
