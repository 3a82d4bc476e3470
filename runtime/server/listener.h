// One gRPC endpoint, with the health service.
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

inline constexpr int kMaxMessageBytes = 128 << 20;  // Received.

class Listener {
 public:
  // What Start would refuse, found without accepting a connection.
  static Status Check(const ServerOptions& options);
  // The services, synchronous or not, must outlive the listener.
  static StatusOr<std::unique_ptr<Listener>> Start(const ServerOptions& options,
                                                   const std::vector<grpc::Service*>& services);
  Listener(std::unique_ptr<grpc::Server> server, std::string address);
  // Gives open calls a moment, cancels the rest, and waits for their handlers.
  ~Listener();

  // A "host:port" that clients can reach.
  const std::string& address() const { return address_; }

 private:
  std::unique_ptr<grpc::Server> server_;
  std::string address_;
};

}  // namespace moiety
