#include "runtime/metrics/metrics.h"

#include <malloc.h>
#include <prometheus/histogram.h>
#include <prometheus/metric_family.h>
#include <prometheus/text_serializer.h>

#include <array>
#include <atomic>
#include <chrono>

#include "core/json.h"
#include "core/stopwatch.h"
#include "runtime/sync/transaction.h"

namespace moiety {
namespace {

using Clock = std::chrono::steady_clock;
using Families = std::vector<prometheus::MetricFamily>;
using Labels = std::vector<prometheus::ClientMetric::Label>;
using prometheus::MetricType;

struct Durations : prometheus::Histogram {
  Durations()
      : Histogram({.001, .0025, .005, .01, .025, .05, .1, .25, .5, 1, 2.5, 5, 10, 25, 50, 100, 250, 500, 1000}) {}
};

struct PushRecord {
  Durations staging;
  Durations switching;
  std::atomic<int64_t> failed = 0;
};

// The series of one metric must be added one after another.
void Add(Families& families, const char* name, const char* help, MetricType type, prometheus::ClientMetric sample) {
  const std::string full = absl::StrCat("moiety_", name);
  if (families.empty() || families.back().name != full) families.push_back({.name = full, .help = help, .type = type});
  families.back().metric.push_back(std::move(sample));
}

void AddCounter(Families& families, const char* name, const char* help, auto value, Labels labels = {}) {
  Add(families, name, help, MetricType::Counter, {.label = std::move(labels), .counter = {static_cast<double>(value)}});
}

void AddGauge(Families& families, const char* name, const char* help, auto value, Labels labels = {}) {
  Add(families, name, help, MetricType::Gauge, {.label = std::move(labels), .gauge = {static_cast<double>(value)}});
}

void AddHistogram(Families& families, const char* name, const char* help, const Durations& times, Labels labels = {}) {
  Add(families, name, help, MetricType::Histogram,
      {.label = std::move(labels), .histogram = times.Collect().histogram});
}

// The library escapes a label, but Prometheus drops a whole scrape for one byte that is not UTF-8.
std::string AsUtf8(const std::string& text) {
  return Json::parse(Json(text).dump(-1, ' ', false, Json::error_handler_t::replace)).get<std::string>();
}

void AddEngine(Families& out, const Engine& engine) {
  const EngineStatus status = engine.status();
  const EngineCounters& counters = status.counters;
  const double pages = static_cast<double>(engine.limits().pages) * engine.limits().groups;
  AddCounter(out, "prompt_tokens_total", "Prompt tokens of every sample that has started", counters.prompt_tokens);
  AddCounter(out, "prompt_tokens_cached_total", "Prompt tokens from the prefix cache", counters.cached_tokens);
  AddCounter(out, "generation_tokens_total", "Tokens generated", counters.generated_tokens);
  AddCounter(out, "spec_decode_num_draft_tokens_total", "Drafts that were verified", counters.draft_tokens);
  AddCounter(out, "spec_decode_num_accepted_tokens_total", "Drafts that were accepted", counters.accepted_draft_tokens);
  AddCounter(out, "finished_samples_total", "Samples that have ended", counters.finished_samples);
  AddCounter(out, "num_preemptions_total", "Samples that were preempted, and gave up their KV cache pages",
             counters.preemptions);
  AddCounter(out, "steps_total", "Forward passes", counters.steps);
  AddCounter(out, "device_seconds_total", "Time that steps took", counters.device_seconds);
  AddGauge(out, "num_requests_running", "Samples that hold pages", status.running);
  AddGauge(out, "num_requests_waiting", "Samples in the queue", status.waiting);
  AddGauge(out, "kv_cache_usage_ratio", "Share of KV pages in use", static_cast<double>(status.used_pages) / pages);
  AddGauge(out, "paused", "1 while paused", status.paused);
  AddGauge(out, "asleep", "1 while weights or KV cache sleep", status.weights_asleep || status.kv_cache_asleep);
  AddGauge(out, "base_version", "Version of the base weights", status.base.version);
}

// Unlike resident memory, this leaves out what the allocator keeps for later, so it shows a leak.
void AddHeap([[maybe_unused]] Families& out) {
#if __GLIBC_PREREQ(2, 33)
  const struct mallinfo2 heap = mallinfo2();
  AddGauge(out, "heap_bytes", "Allocated by rank 0 and not freed", heap.uordblks + heap.hblkhd);
#endif
}

void AddAdapters(Families& out, const Leader& leader) {
  const Status listed = leader.engine->Call([&](StepContext&) {
    for (const AdapterListing& adapter : leader.adapters->List()) {
      AddGauge(out, "adapter_version", "Version of an adapter", adapter.version, {{"adapter", AsUtf8(adapter.name)}});
    }
    return OkStatus();
  });
  listed.IgnoreError();  // The engine is stopping.
}

void AddBalance(Families& out, Balancer& balancer) {
  AddCounter(out, "experts_moved_total", "Experts that the balancer has moved", balancer.experts_moved());
  const StatusOr<LoadsSnapshot> window = balancer.CurrentLoads();
  if (!window.ok()) return;  // Loads are counted only with --enable-eplb.
  const StatusOr<Placement> map = balancer.CurrentMap();
  if (!map.ok()) return;
  for (size_t layer = 0; layer < window->loads.size(); ++layer) {
    AddGauge(out, "expert_imbalance", "Busiest rank / mean rank of an MoE layer, over the balancer's window",
             Imbalance(RankLoads(window->loads[layer], map->layers[layer], map->ranks)),
             {{"layer", std::to_string(layer)}});
  }
}

// `pushes` holds the record of adapter pushes, and then that of base weights.
void AddPushes(Families& out, const std::array<PushRecord, 2>& pushes) {
  const std::array<Labels, 2> labels = {Labels{{"target", "adapter"}}, Labels{{"target", "base"}}};
  for (const int i : {0, 1}) {
    AddHistogram(out, "push_staging_seconds", "Checking and converting a push", pushes[i].staging, labels[i]);
  }
  for (const int i : {0, 1}) {
    AddHistogram(out, "push_switch_seconds", "Switching to a push", pushes[i].switching, labels[i]);
  }
  for (const int i : {0, 1}) {
    AddCounter(out, "push_failures_total", "Pushes that ended with no commit", pushes[i].failed.load(), labels[i]);
  }
}

}  // namespace

class Metrics::Collector {
 public:
  explicit Collector(const Leader& leader) : leader_(leader) {}

  Families Collect() const {
    Families out;
    AddAdapters(out, leader_);
    AddEngine(out, *leader_.engine);
    AddBalance(out, *leader_.balancer);
    AddHistogram(out, "e2e_request_latency_seconds", "From arrival to a request's last output", latency);
    AddHistogram(out, "time_to_first_token_seconds", "From arrival to a streamed request's first token", first_token);
    AddCounter(out, "request_failures_total", "Requests that ended with an error", failed.load());
    AddPushes(out, pushes);
    AddHeap(out);
    return out;
  }

  Durations latency;
  Durations first_token;
  std::atomic<int64_t> failed = 0;
  std::array<PushRecord, 2> pushes;

 private:
  const Leader& leader_;
};

Metrics::Metrics(const Leader& leader) : collector_(std::make_shared<Collector>(leader)) {}

Metrics::~Metrics() = default;

OutputSink Metrics::Time(const std::vector<Request>& requests, OutputSink sink) {
  std::vector<bool> before_first;  // For each request: it is streamed, and its first token is still to come.
  before_first.reserve(requests.size());
  for (const Request& request : requests) before_first.push_back(request.stream);
  return [record = collector_, start = Clock::now(), before_first = std::move(before_first),
          sink = std::move(sink)](Output output) mutable {
    if (!output.token_ids.empty() && before_first[output.request]) {
      before_first[output.request] = false;
      record->first_token.Observe(SecondsSince(start));
    }
    if (!output.error.ok()) {
      ++record->failed;
    } else if (output.last) {
      record->latency.Observe(SecondsSince(start));
    }
    sink(std::move(output));
  };
}

void Metrics::NotePush(bool base, const StatusOr<Committed>& outcome) {
  PushRecord& record = collector_->pushes[base ? 1 : 0];
  if (!outcome.ok()) {
    ++record.failed;
    return;
  }
  record.staging.Observe(outcome->staging_seconds);
  record.switching.Observe(outcome->switch_seconds);
}

std::string Metrics::Scrape() const { return prometheus::TextSerializer().Serialize(collector_->Collect()); }

}  // namespace moiety
