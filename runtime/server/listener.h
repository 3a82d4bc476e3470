// One gRPC endpoint: its port, its TLS, the access check in front of every call, and the health service.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "core/status.h"
#include "runtime/server/server_options.h"

namespace grpc {
class Server;
class Service;
}  // namespace grpc

namespace moiety {

class Acceptor;
class Access;

inline constexpr int kMaxMessageBytes = 128 << 20;  // The largest message that the engine receives.

class Listener {
 public:
  // What Start would refuse. Call it first, before the model loads: it alone finds a TLS key that does not match its
  // certificate.
  static Status Check(const ServerOptions& options);
  // `access` and the services must outlive the listener.
  static StatusOr<std::unique_ptr<Listener>> Start(const ServerOptions& options, const Access& access,
                                                   const std::vector<grpc::Service*>& services);
  Listener(std::unique_ptr<grpc::Server> server, std::unique_ptr<Acceptor> acceptor, std::string address);
  // Gives open calls a moment, cancels the rest, and waits for their handlers.
  ~Listener();

  // A "host:port" that clients can reach.
  const std::string& address() const { return address_; }

 private:
  std::unique_ptr<grpc::Server> server_;
  std::unique_ptr<Acceptor> acceptor_;
  std::string address_;
};

}  // namespace moiety
