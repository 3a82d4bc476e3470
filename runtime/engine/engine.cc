#include "runtime/engine/engine.h"

#include <absl/container/flat_hash_set.h>

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <future>
#include <mutex>

#include "runtime/engine/step_loop.h"

namespace moiety {
namespace {

using Task = std::function<void(StepContext&)>;

constexpr auto kPollInterval = std::chrono::milliseconds(1);
// A push is a dozen calls in a row, and each would wait for a step. So the next step waits a little for the next call,
// while the device works on the one in flight.
constexpr auto kNextCallWait = std::chrono::microseconds(300);
constexpr auto kMostCallTime = std::chrono::milliseconds(1);
constexpr int64_t kMaxQueuedTokens = int64_t{1} << 28;  // Of prompts: 1 GiB.

Status Stopped() { return absl::UnavailableError("the engine is shutting down"); }

// What a request takes from the queue's bounds, until its last output.
struct Share {
  int64_t samples = 0;
  int64_t tokens = 0;
};

}  // namespace

struct Engine::State {
  State(const EngineLimits& limits, const EngineSettings& settings, Executor& executor)
      : limits(limits),
        settings(settings),
        loop(limits, settings.enable_prefix_caching, executor, [this](EngineStatus latest) {
          const std::lock_guard lock(mutex);
          status = std::move(latest);
        }) {}

  // False once the engine is stopping; no task comes after that.
  bool RunTasks() {
    const auto last_start = std::chrono::steady_clock::now() + kMostCallTime;
    std::unique_lock lock(mutex);
    while (true) {
      std::vector<Task> taken = std::exchange(tasks, {});
      const bool go_on = !stopping;
      woken = false;
      lock.unlock();
      for (const Task& task : taken) task(loop);
      taken.clear();  // Without the lock.
      const bool may_wait = std::exchange(answered, false) && loop.scheduler().steps_in_flight() > 0;
      if (!may_wait || !go_on || std::chrono::steady_clock::now() > last_start) return go_on;
      lock.lock();
      if (!wakeup.wait_for(lock, kNextCallWait, [this] { return !tasks.empty(); })) return true;
    }
  }

  void Idle(bool poll) {
    std::unique_lock lock(mutex);
    const auto wanted = [this] { return stopping || woken || !tasks.empty(); };
    if (poll) {
      wakeup.wait_for(lock, kPollInterval, wanted);
    } else {
      wakeup.wait(lock, wanted);
    }
  }

  // Under `mutex`.
  Status Reserve(const Share& share) {
    if (queued_samples + share.samples > settings.max_queued_requests) {
      return absl::ResourceExhaustedError(absl::StrCat("the queue is full: ", share.samples, " more samples beside ",
                                                       queued_samples.load(), " unfinished ones exceed ",
                                                       settings.max_queued_requests,
                                                       "; send fewer, retry later, or raise --max-queued-requests"));
    }
    if (queued_tokens + share.tokens > kMaxQueuedTokens) {
      return absl::ResourceExhaustedError(
          absl::StrCat("the queue is full: it holds at most ", kMaxQueuedTokens, " prompt tokens; retry later"));
    }
    queued_samples += share.samples;
    queued_tokens += share.tokens;
    return OkStatus();
  }

  const EngineLimits limits;
  const EngineSettings settings;
  std::atomic<int64_t> queued_samples = 0;
  std::atomic<int64_t> queued_tokens = 0;

  std::mutex mutex;  // Guards this block.
  std::condition_variable wakeup;
  std::vector<Task> tasks;
  uint64_t last_ticket = 0;
  bool woken = false;
  bool stopping = false;
  EngineStatus status;

  // The step thread's.
  StepLoop loop;
  std::vector<EngineHook> hooks;
  bool answered = false;  // A Call, among the last tasks.
};

Engine::Engine(const EngineLimits& limits, const EngineSettings& settings, Executor& executor)
    : state_(std::make_unique<State>(limits, settings, executor)) {}

Engine::~Engine() = default;

void Engine::SetAdapters(AdapterDirectory& adapters) { state_->loop.scheduler().SetAdapters(adapters); }
void Engine::AddHook(EngineHook hook) { state_->hooks.push_back(std::move(hook)); }
void Engine::AddSleepGuard(SleepGuard guard) { state_->loop.AddSleepGuard(std::move(guard)); }
StepContext& Engine::context() { return state_->loop; }
const EngineLimits& Engine::limits() const { return state_->limits; }
const EngineSettings& Engine::settings() const { return state_->settings; }

void Engine::Run() {
  StepLoop& loop = state_->loop;
  while (state_->RunTasks()) {
    bool poll = false;
    for (const EngineHook& hook : state_->hooks) poll |= hook(loop);
    if (loop.Advance()) continue;
    // Requests that could not be planned wait for an adapter slot, or for admission.
    state_->Idle(poll || (loop.stepping() && loop.scheduler().unfinished_samples() > 0));
  }
  loop.Settle();
  loop.scheduler().FailAll(Stopped());
  loop.Flush();
}

void Engine::Stop() {
  const std::lock_guard lock(state_->mutex);
  state_->stopping = true;
  state_->wakeup.notify_one();
}

StatusOr<uint64_t> Engine::Submit(std::vector<Request> requests, OutputSink sink) {
  State& state = *state_;
  std::vector<Status> verdicts;
  std::vector<Share> shares;
  Share total;
  for (const Request& request : requests) {
    verdicts.push_back(Validate(request, state.limits));
    shares.push_back(verdicts.back().ok() ? Share{request.n, std::ssize(request.prompt_token_ids)} : Share{});
    total.samples += shares.back().samples;
    total.tokens += shares.back().tokens;
  }
  auto counting_sink =
      std::make_shared<OutputSink>([&state, shares = std::move(shares), sink = std::move(sink)](Output output) {
        if (output.last) {
          state.queued_samples -= shares[output.request].samples;
          state.queued_tokens -= shares[output.request].tokens;
        }
        sink(std::move(output));
      });

  const std::lock_guard lock(state.mutex);
  if (state.stopping) return Stopped();
  RETURN_IF_ERROR(state.Reserve(total));
  const uint64_t ticket = ++state.last_ticket;
  state.tasks.emplace_back([&loop = state.loop, ticket, requests = std::move(requests), verdicts = std::move(verdicts),
                            counting_sink](StepContext&) mutable {
    for (int i = 0; i < std::ssize(requests); ++i) {
      verdicts[i].Update(loop.Refusal());
      loop.scheduler().Add({ticket, i}, std::move(requests[i]), counting_sink, verdicts[i]);
    }
  });
  state.wakeup.notify_one();
  return ticket;
}

void Engine::Cancel(uint64_t ticket) {
  Post([this, ticket](StepContext&) { state_->loop.scheduler().Cancel(ticket); });
}

bool Engine::Post(std::function<void(StepContext&)> task) {
  const std::lock_guard lock(state_->mutex);
  if (state_->stopping) return false;
  state_->tasks.push_back(std::move(task));
  state_->wakeup.notify_one();
  return true;
}

void Engine::Wake() {
  const std::lock_guard lock(state_->mutex);
  state_->woken = true;
  state_->wakeup.notify_one();
}

EngineStatus Engine::status() const {
  const std::lock_guard lock(state_->mutex);
  return state_->status;
}

Status Engine::Call(const std::function<Status(StepContext&)>& task) {
  const auto outcome = std::make_shared<std::promise<Status>>();
  std::future<Status> done = outcome->get_future();
  const bool posted = Post([this, &task, outcome](StepContext& context) {
    Status status = task(context);
    state_->loop.Flush();
    state_->answered = true;
    outcome->set_value(std::move(status));
  });
  return posted ? done.get() : Stopped();
}

StatusOr<int> Engine::Abort(const std::vector<std::string>& ids) {
  const absl::flat_hash_set<std::string> chosen(ids.begin(), ids.end());
  return AbortIf([&chosen](const Request& request) { return !request.id.empty() && chosen.contains(request.id); });
}

StatusOr<int> Engine::AbortAll() {
  return AbortIf([](const Request&) { return true; });
}

StatusOr<int> Engine::AbortIf(const std::function<bool(const Request&)>& chosen) {
  int aborted = 0;
  RETURN_IF_ERROR(Call([&](StepContext&) {
    aborted = state_->loop.scheduler().AbortIf(chosen);
    return OkStatus();
  }));
  return aborted;
}

Status Engine::Pause() {
  return Call([this](StepContext&) {
    state_->loop.SetPaused(true);
    return OkStatus();
  });
}

Status Engine::Resume() {
  return Call([this](StepContext&) {
    state_->loop.SetPaused(false);
    return OkStatus();
  });
}

Status Engine::Sleep(int level) {
  return Call([this, level](StepContext&) { return state_->loop.Sleep(level); });
}

Status Engine::WakeUp(const std::vector<std::string>& tags) {
  return Call([this, &tags](StepContext&) { return state_->loop.WakeUp(tags); });
}

}  // namespace moiety
