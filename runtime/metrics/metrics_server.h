// The HTTP endpoint that Prometheus scrapes. It answers GET /metrics, and asks for a key if the engine has an API key.
#pragma once

#include <atomic>
#include <functional>
#include <memory>
#include <string>

#include "core/status.h"

struct MHD_Daemon;

namespace moiety {

class Acceptor;
class Access;
struct Connection;

class MetricsServer {
 public:
  // Returns the metrics in Prometheus's text format. It is called on the server's thread.
  using Scrape = std::function<std::string()>;

  // `access` and whatever `scrape` uses must outlive the server.
  static StatusOr<std::unique_ptr<MetricsServer>> Start(const std::string& host, int port, const Access& access,
                                                        Scrape scrape);
  MetricsServer(const Access& access, Scrape scrape);
  MetricsServer(const MetricsServer&) = delete;
  MetricsServer& operator=(const MetricsServer&) = delete;
  ~MetricsServer();

 private:
  struct Handler;  // The callbacks that libmicrohttpd is given.

  void Add(const Connection& connection);

  const Access& access_;
  Scrape scrape_;
  MHD_Daemon* daemon_ = nullptr;
  std::atomic<int> connections_ = 0;
  std::unique_ptr<Acceptor> acceptor_;
};

}  // namespace moiety
