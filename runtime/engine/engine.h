// The engine runs the step loop on rank 0's main thread (the step thread), and is how other threads reach that loop.
#pragma once

#include <chrono>
#include <cstdint>
#include <functional>
#include <memory>
#include <mutex>
#include <shared_mutex>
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
  int max_queued_requests = 65536;  // Counts unfinished samples, running ones included.
  bool dummy_weights = false;
};

// Which base weights the engine has; see WeightsState.
struct BaseStatus {
  int64_t version = 0;  // The user's number, which two commits may share.
  uint64_t id = 1;      // Grows with every commit.
  bool dummy = false;
  bool whole = true;  // Whether asleep or not.
  Status readable;    // An error while the weights are asleep or not whole.
};

struct EngineStatus {
  EngineCounters counters;
  int64_t step_commands = 0;  // Rank commands that have run between steps.
  int running = 0;            // This and `waiting` count samples.
  int waiting = 0;
  int64_t used_pages = 0;
  BaseStatus base;
  bool paused = false;
  bool weights_asleep = false;
  bool kv_cache_asleep = false;
  std::string refusal;  // Why new requests are refused, if they are.
};

// Runs before every step, and whenever an idle loop wakes, as it does when a background command completes. Returns true
// if it has more to do at once, which keeps the loop from going idle.
using EngineHook = std::function<bool(StepContext&)>;

// Both run on the step thread before a sleep. A guard may refuse the sleep, and changes nothing. Hooks run only once
// every guard has agreed and no step is in flight, and cannot refuse.
using SleepGuard = std::function<Status()>;
using SleepHook = std::function<void(SleepLevel)>;

class Engine {
 public:
  Engine(const EngineLimits& limits, const EngineSettings& settings, Executor& executor);
  Engine(const Engine&) = delete;
  Engine& operator=(const Engine&) = delete;
  ~Engine();

  // Call these before Run.

  // Without a directory, a request that names an adapter is refused.
  void SetAdapters(AdapterDirectory& adapters);
  void AddHook(EngineHook hook);
  void AddSleepGuard(SleepGuard guard);
  void AddSleepHook(SleepHook hook);

  // Runs the step loop until Stop. When it returns, every request has had its last output and no step is in flight.
  void Run();
  // For the main thread, before and after Run.
  StepContext& context();

  // Any thread may call these, and they do not wait.

  // Unfinished requests fail with UNAVAILABLE.
  void Stop();

  // Queues all of the requests, or none if the queue is full. An invalid request fails alone, through `sink`. Returns a
  // ticket for Cancel.
  StatusOr<uint64_t> Submit(std::vector<Request> requests, OutputSink sink);
  // Aborts the unfinished requests of a submission.
  void Cancel(uint64_t ticket);

  // Queues `task` for the step thread, which runs it between two steps, even when idle or paused. Tasks and submissions
  // keep their order. Returns false if the engine has stopped, in which case `task` never runs.
  bool Post(std::function<void(StepContext&)> task);
  // Makes an idle loop run its hooks and the conditions of Await.
  void Wake();
  // The same, no later than `time`. Unlike the rest, this is for the step thread only.
  void WakeAt(std::chrono::steady_clock::time_point time);

  EngineStatus status() const;
  const EngineLimits& limits() const;
  const EngineSettings& settings() const;
  // Threads other than the step thread may use it for background commands only.
  Executor& executor() const;

  // These wait, so the step thread must not call them. Once the engine has stopped they return UNAVAILABLE.

  // Runs `task` on the step thread between two steps.
  Status Call(const std::function<Status(StepContext&)>& task);
  // Runs `condition` on the step thread between steps, and whenever an idle loop wakes, until it returns true or fails.
  Status Await(const std::function<StatusOr<bool>(StepContext&)>& condition);
  // These two return the number of requests that they ended.
  StatusOr<int> Abort(const std::vector<std::string>& ids);
  StatusOr<int> AbortAll();
  // Ends single samples, if they have a token, and returns how many.
  StatusOr<int> AbortSamples(const std::vector<SampleKey>& samples);
  Status Pause();
  Status Resume();
  Status Sleep(int level);
  Status WakeUp(const std::vector<std::string>& tags);

  // Runs `read` on the calling thread if the base weights are awake and whole, and keeps them so until it returns.
  // Steps go on meanwhile, and experts may move.
  Status ReadBase(const std::function<Status(const BaseStatus&)>& read);
  // Waits for the calls of ReadBase under way, and holds up new ones until the lock is released.
  std::unique_lock<std::shared_mutex> ExcludeBaseReaders();

 private:
  struct State;

  StatusOr<int> AbortIf(const std::function<bool(const Request&)>& chosen);

  std::unique_ptr<State> state_;
};

}  // namespace moiety
