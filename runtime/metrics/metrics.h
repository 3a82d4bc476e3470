// The Prometheus metrics of a serving engine. metrics_server.h serves them over HTTP.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "core/status.h"
#include "runtime/rank/rank.h"

namespace moiety {

struct Committed;

// Records how long requests and pushes take. Every other metric is read from the engine at each scrape.
class Metrics {
 public:
  explicit Metrics(const Leader& leader);
  Metrics(const Metrics&) = delete;
  Metrics& operator=(const Metrics&) = delete;
  ~Metrics();

  // Any thread. Returns a sink that times the requests from now, and passes their outputs on.
  OutputSink Time(const std::vector<Request>& requests, OutputSink sink);
  // Any thread. Records a push, of base weights or of an adapter, that has ended.
  void NotePush(bool base, const StatusOr<Committed>& outcome);

  // Any thread but the step thread, which it waits for. Returns all metrics in Prometheus's text format.
  std::string Scrape() const;

 private:
  class Collector;

  std::shared_ptr<Collector> collector_;
};

}  // namespace moiety
