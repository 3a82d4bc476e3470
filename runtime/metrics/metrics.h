// Prometheus metrics of a serving engine.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "core/status.h"
#include "runtime/rank/rank.h"
#include "runtime/server/access.h"

namespace prometheus {
class Exposer;
}  // namespace prometheus

namespace moiety {

struct Committed;

// Keeps the times of requests and pushes. The rest is read from the engine at each scrape.
class Metrics {
 public:
  // What Expose would refuse, found before the model loads.
  static Status Check(const std::string& host, int port, const Access& access, bool insecure);

  explicit Metrics(const Leader& leader);
  Metrics(const Metrics&) = delete;
  Metrics& operator=(const Metrics&) = delete;
  ~Metrics();

  // Any thread. Returns a sink that times the requests from now, and passes their outputs on.
  OutputSink Time(const std::vector<Request>& requests, OutputSink sink);
  // Any thread.
  void NotePush(bool base, const StatusOr<Committed>& outcome);

  // Serves /metrics. A scrape waits for the step thread, so Engine::Run must follow.
  Status Expose(const std::string& host, int port, const Access& access);

 private:
  class Collector;

  std::shared_ptr<Collector> collector_;
  std::unique_ptr<prometheus::Exposer> exposer_;
};

}  // namespace moiety
