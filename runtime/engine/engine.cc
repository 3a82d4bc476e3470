#include "runtime/engine/engine.h"

#include <absl/container/flat_hash_set.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <condition_variable>
#include <future>
#include <map>
#include <mutex>
#include <optional>

#include "runtime/engine/step_loop.h"

namespace moiety {
namespace {

using Clock = std::chrono::steady_clock;
using Task = std::function<void(StepContext&)>;

// How soon the scheduler tries again when it has requests but could plan none of them.
constexpr auto kReplanInterval = std::chrono::milliseconds(1);
constexpr int64_t kMaxQueuedTokens = int64_t{1} << 28;  // Prompt tokens, which then take 1 GiB.
// In one submission. Any further unknown names are refused on the step thread, without a suggestion.
constexpr size_t kMostAdapterNamesChecked = 16;

Status Stopped() { return absl::UnavailableError("the engine is shutting down"); }

// What a request counts for against the queue's limits, until its last output.
struct QueueShare {
  int64_t samples = 0;
  int64_t tokens = 0;
};

// A call of Engine::Await. `condition` belongs to the calling thread, which waits for `outcome`.
struct Waiter {
  const std::function<StatusOr<bool>(StepContext&)>* condition = nullptr;
  std::promise<Status> outcome;
};

// For each request, why it must be refused, as far as can be told away from the step thread.
std::vector<Status> CheckRequests(const std::vector<Request>& requests, const EngineLimits& limits,
                                  const AdapterDirectory* adapters) {
  std::vector<Status> verdicts;
  verdicts.reserve(requests.size());
  std::map<std::string, Status> checked_names;
  for (const Request& request : requests) {
    Status& verdict = verdicts.emplace_back(Validate(request, limits));
    if (!verdict.ok() || adapters == nullptr || request.adapter.empty()) continue;
    if (const auto checked = checked_names.find(request.adapter); checked != checked_names.end()) {
      verdict = checked->second;
    } else if (checked_names.size() < kMostAdapterNamesChecked) {
      verdict = checked_names[request.adapter] = adapters->CheckLoaded(request.adapter);
    }
  }
  return verdicts;
}

}  // namespace

struct Engine::State {
  State(const EngineLimits& limits, const EngineSettings& settings, Executor& executor)
      : limits(limits),
        settings(settings),
        executor(executor),
        loop(
            limits, settings.enable_prefix_caching, executor,
            [this](EngineStatus latest) {
              const std::lock_guard lock(mutex);
              status = std::move(latest);
            },
            WeightsState(settings.dummy_weights)) {}

  // Returns false once the engine is stopping; no task is queued after that.
  bool RunTasks() {
    std::unique_lock lock(mutex);
    const std::vector<Task> taken = std::exchange(tasks, {});
    const bool go_on = !stopping;
    woken = false;
    lock.unlock();
    if (wake_time && *wake_time <= Clock::now()) wake_time.reset();
    for (const Task& task : taken) task(loop);
    return go_on;
  }

  // Returns whether the waiter has its answer now. By then, status() shows what its condition did.
  bool TryAnswer(Waiter& waiter) {
    const StatusOr<bool> reached = (*waiter.condition)(loop);
    if (reached.ok() && !*reached) return false;
    loop.Flush();
    waiter.outcome.set_value(reached.status());
    return true;
  }

  void Idle(bool replan) {
    std::unique_lock lock(mutex);
    std::optional<Clock::time_point> deadline = wake_time;
    if (replan) deadline = std::min(deadline.value_or(Clock::time_point::max()), Clock::now() + kReplanInterval);
    const auto wanted = [this] { return stopping || woken || !tasks.empty(); };
    if (deadline) {
      wakeup.wait_until(lock, *deadline, wanted);
    } else {
      wakeup.wait(lock, wanted);
    }
  }

  // The caller holds `mutex`.
  Status Reserve(const QueueShare& share) {
    if (queued_samples + share.samples > settings.max_queued_requests) {
      return absl::ResourceExhaustedError(absl::StrCat("the queue is full: ", share.samples, " more samples on top of ",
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
  Executor& executor;
  const AdapterDirectory* adapters = nullptr;
  std::atomic<int64_t> queued_samples = 0;
  std::atomic<int64_t> queued_tokens = 0;

  std::shared_mutex base_readers;
  std::mutex base_readers_queue;  // Held while waiting for `base_readers`, so that readers cannot starve a writer.

  std::mutex mutex;  // Guards this block.
  std::condition_variable wakeup;
  std::vector<Task> tasks;
  uint64_t last_ticket = 0;
  bool woken = false;
  bool stopping = false;
  EngineStatus status;

  // Only the step thread uses these.
  StepLoop loop;
  std::vector<EngineHook> hooks;
  std::vector<std::shared_ptr<Waiter>> waiters;
  std::optional<Clock::time_point> wake_time;
};

Engine::Engine(const EngineLimits& limits, const EngineSettings& settings, Executor& executor)
    : state_(std::make_unique<State>(limits, settings, executor)) {
  state_->loop.Flush();
  executor.SetCompletionListener([this] { Wake(); });
}

Engine::~Engine() { state_->executor.SetCompletionListener(nullptr); }

void Engine::SetAdapters(AdapterDirectory& adapters) {
  state_->adapters = &adapters;
  state_->loop.scheduler().SetAdapters(adapters);
}

void Engine::AddHook(EngineHook hook) { state_->hooks.push_back(std::move(hook)); }
void Engine::AddSleepGuard(SleepGuard guard) { state_->loop.AddSleepGuard(std::move(guard)); }
void Engine::AddSleepHook(SleepHook hook) { state_->loop.AddSleepHook(std::move(hook)); }
Executor& Engine::executor() const { return state_->executor; }
StepContext& Engine::context() { return state_->loop; }
const EngineLimits& Engine::limits() const { return state_->limits; }
const EngineSettings& Engine::settings() const { return state_->settings; }

void Engine::Run() {
  StepLoop& loop = state_->loop;
  while (state_->RunTasks()) {
    bool more_to_do = false;
    for (const EngineHook& hook : state_->hooks) more_to_do |= hook(loop);
    // A waiter may leave work for the hooks, or fulfil another waiter's condition.
    more_to_do |= std::erase_if(state_->waiters, [this](const auto& waiter) { return state_->TryAnswer(*waiter); }) > 0;
    if (loop.Advance() || more_to_do) continue;
    state_->Idle(/*replan=*/loop.stepping() && loop.scheduler().unfinished_samples() > 0);
  }
  loop.FinishSteps();
  loop.scheduler().FailAll(Stopped());
  loop.Flush();
  for (const auto& waiter : std::exchange(state_->waiters, {})) waiter->outcome.set_value(Stopped());
}

void Engine::Stop() {
  const std::lock_guard lock(state_->mutex);
  state_->stopping = true;
  state_->wakeup.notify_one();
}

StatusOr<uint64_t> Engine::Submit(std::vector<Request> requests, OutputSink sink) {
  State& state = *state_;
  std::vector<Status> verdicts = CheckRequests(requests, state.limits, state.adapters);
  std::vector<QueueShare> shares(requests.size());
  QueueShare total;
  for (size_t i = 0; i < requests.size(); ++i) {
    if (!verdicts[i].ok()) {
      requests[i] = {};  // Frees a large prompt here instead of on the step thread.
      continue;
    }
    shares[i] = {requests[i].n, std::ssize(requests[i].prompt_token_ids)};
    total.samples += shares[i].samples;
    total.tokens += shares[i].tokens;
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
    const Status refusal = loop.Refusal();
    for (int i = 0; i < std::ssize(requests); ++i) {
      verdicts[i].Update(refusal);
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

void Engine::WakeAt(Clock::time_point time) { state_->wake_time = std::min(state_->wake_time.value_or(time), time); }

EngineStatus Engine::status() const {
  const std::lock_guard lock(state_->mutex);
  return state_->status;
}

Status Engine::Call(const std::function<Status(StepContext&)>& task) {
  return Await([&task](StepContext& context) -> StatusOr<bool> {
    RETURN_IF_ERROR(task(context));
    return true;
  });
}

Status Engine::Await(const std::function<StatusOr<bool>(StepContext&)>& condition) {
  const auto waiter = std::make_shared<Waiter>();
  waiter->condition = &condition;
  std::future<Status> outcome = waiter->outcome.get_future();
  const bool posted = Post([this, waiter](StepContext&) {
    if (!state_->TryAnswer(*waiter)) state_->waiters.push_back(waiter);
  });
  return posted ? outcome.get() : Stopped();
}

StatusOr<int> Engine::Abort(const std::vector<std::string>& ids) {
  if (ids.empty()) return 0;
  const absl::flat_hash_set<std::string> chosen(ids.begin(), ids.end());
  return AbortIf([&chosen](const Request& request) { return !request.id.empty() && chosen.contains(request.id); });
}

StatusOr<int> Engine::AbortAll() {
  return AbortIf([](const Request&) { return true; });
}

StatusOr<int> Engine::AbortSamples(const std::vector<SampleKey>& samples) {
  if (samples.empty()) return 0;
  const std::set<SampleKey> chosen(samples.begin(), samples.end());
  int aborted = 0;
  RETURN_IF_ERROR(Call([&](StepContext&) {
    aborted = state_->loop.scheduler().AbortSamples(chosen);
    return OkStatus();
  }));
  return aborted;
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
  const auto no_readers = ExcludeBaseReaders();
  return Call([this, level](StepContext&) { return state_->loop.Sleep(level); });
}

Status Engine::WakeUp(const std::vector<std::string>& tags) {
  // Of any three distinct tags one is unknown, so the step thread never needs to see more.
  std::vector<std::string> distinct;
  for (const std::string& tag : tags) {
    if (distinct.size() < 3 && std::ranges::count(distinct, tag) == 0) distinct.push_back(tag);
  }
  return Call([this, &distinct](StepContext&) { return state_->loop.WakeUp(distinct); });
}

Status Engine::ReadBase(const std::function<Status(const BaseStatus&)>& read) {
  std::unique_lock queue(state_->base_readers_queue);
  const std::shared_lock reading(state_->base_readers);
  queue.unlock();
  const BaseStatus base = status().base;
  RETURN_IF_ERROR(base.readable);
  return read(base);
}

std::unique_lock<std::shared_mutex> Engine::ExcludeBaseReaders() {
  const std::lock_guard queue(state_->base_readers_queue);
  return std::unique_lock(state_->base_readers);
}

}  // namespace moiety
