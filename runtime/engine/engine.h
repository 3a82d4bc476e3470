// The step loop on rank 0, and other threads' way into it.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "core/status.h"
#include "runtime/engine/adapter_directory.h"
#include "runtime/engine/counters.h"
#include "runtime/engine/executor.h"
#include "runtime/engine/request.h"
#include "runtime/engine/step_context.h"
#include "runtime/options/options.h"

namespace moiety {

struct EngineSettings {
  bool enable_prefix_caching = true;
  int max_queued_requests = 65536;  // Unfinished samples, running ones included.
};

struct EngineStatus {
  EngineCounters counters;
  int running = 0;  // Samples.
  int waiting = 0;
  int64_t used_pages = 0;
  int64_t base_version = 0;
  bool paused = false;
  bool weights_asleep = false;
  bool kv_cache_asleep = false;
  std::string refusal;
};

// Runs before every step, and whenever an idle loop wakes. It returns true to be called again within a few
// milliseconds even if the engine is idle.
using EngineHook = std::function<bool(StepContext&)>;

// Asked on the step thread before the engine sleeps. An error refuses the sleep.
using SleepGuard = std::function<Status(StepContext&, int level)>;

class Engine {
 public:
  Engine(const EngineLimits& limits, const EngineSettings& settings, Executor& executor);
  Engine(const Engine&) = delete;
  Engine& operator=(const Engine&) = delete;
  ~Engine();

  // Before Run. Without a directory, a request that names an adapter is refused.
  void SetAdapters(AdapterDirectory& adapters);
  void AddHook(EngineHook hook);
  void AddSleepGuard(SleepGuard guard);

  // The step loop, on the main thread. When it returns, every request has had its last output and no step is in flight.
  void Run();
  // For the main thread before and after Run.
  StepContext& context();

  // Any thread may call the rest.

  // Unfinished requests fail with UNAVAILABLE.
  void Stop();

  // Takes all of the requests or none; one that is not valid fails alone, through `sink`. Returns a ticket for Cancel.
  StatusOr<uint64_t> Submit(std::vector<Request> requests, OutputSink sink);
  // Aborts what is left of a submission.
  void Cancel(uint64_t ticket);

  // Queues `task` for the step thread, which runs it between two steps, also when idle or paused. Tasks and
  // submissions keep their order. False if the engine has stopped, and `task` will never run.
  bool Post(std::function<void(StepContext&)> task);
  // Makes an idle loop run its hooks.
  void Wake();

  EngineStatus status() const;
  const EngineLimits& limits() const;
  const EngineSettings& settings() const;

  // These wait for the step thread, so they are not for it to call. Once it has stopped they return UNAVAILABLE.
  Status Call(const std::function<Status(StepContext&)>& task);
  // These two return the number of requests that they ended.
  StatusOr<int> Abort(const std::vector<std::string>& ids);
  StatusOr<int> AbortAll();
  Status Pause();
  Status Resume();
  Status Sleep(int level);
  Status WakeUp(const std::vector<std::string>& tags);

 private:
  struct State;

  StatusOr<int> AbortIf(const std::function<bool(const Request&)>& chosen);

  std::unique_ptr<State> state_;
};

}  // namespace moiety
