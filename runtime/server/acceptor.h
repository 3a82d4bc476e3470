// Accepts TCP connections on a thread of its own, and hands them to a server.
//
// gRPC's own accept loop stops for good the first time that the process has no file descriptor left. This one waits and
// tries again, and it turns connections away before they can use up the descriptors that the engine itself needs.
#pragma once

#include <functional>
#include <memory>
#include <string>
#include <thread>
#include <vector>

#include "core/status.h"
#include "runtime/server/addresses.h"

namespace moiety {

// Raises the process's soft limit on file descriptors towards its hard limit. Call it once, at start.
void RaiseDescriptorLimit();

class Acceptor {
 public:
  // Metrics may use some of the descriptors that clients may not, so that a full engine can still be watched.
  enum class Purpose { kClients, kMetrics };
  // Takes over the sockets, which are non-blocking, of connections that arrived together.
  using Handler = std::function<void(const std::vector<Connection>&)>;

  // `handler` is called on the acceptor's thread until the acceptor is destroyed.
  static StatusOr<std::unique_ptr<Acceptor>> Start(const std::string& host, int port, Purpose purpose, Handler handler);
  Acceptor(std::vector<int> listening, int stop_event, Purpose purpose, Handler handler);
  Acceptor(const Acceptor&) = delete;
  Acceptor& operator=(const Acceptor&) = delete;
  ~Acceptor();

  int port() const { return LocalAddress(listening_.front()).port(); }

 private:
  void Run() const;

  std::vector<int> listening_;
  int stop_event_;
  Purpose purpose_;
  Handler handler_;
  std::thread thread_;
};

}  // namespace moiety
