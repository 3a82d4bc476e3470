// The interface through which rank 0 runs steps and rank commands on all ranks.
#pragma once

#include <chrono>
#include <cstdint>
#include <functional>
#include <future>
#include <memory>
#include <mutex>
#include <string>
#include <type_traits>
#include <utility>
#include <vector>

#include "core/status.h"
#include "core/wire.h"
#include "runtime/engine/command.h"
#include "runtime/engine/step_plan.h"

namespace moiety {

inline constexpr int kStepsInFlight = 2;

// A rank or a device that fails ends the whole job, so the only errors are those that command handlers return.
class Executor {
 public:
  virtual ~Executor() = default;

  // For the step thread only.

  // Queues a step on every rank. At most kStepsInFlight steps may have been launched and not yet collected.
  virtual void Launch(const StepPlan& plan) = 0;
  // Waits for the oldest step in flight.
  virtual StepResult Collect() = 0;
  // Runs a step command and waits for every rank. Device work that it queues comes after all steps launched so far,
  // which may still be running.
  template <typename Request, typename Reply>
  CommandResult<Reply> Call(StepCommand<Request, Reply> command, const std::type_identity_t<Request>& request = {}) {
    ++step_commands_;
    return Decode<Reply>(CallEncoded(command.name, wire::Encode(request)));
  }
  // How many step commands have been called.
  int64_t step_commands() const { return step_commands_; }

  // For any thread.

  // Starts a background command. The future is ready once every rank has replied; it may be dropped before that.
  template <typename Request, typename Reply>
  std::future<CommandResult<Reply>> Start(BackgroundCommand<Request, Reply> command,
                                          const std::type_identity_t<Request>& request = {}) {
    const auto result = std::make_shared<std::promise<CommandResult<Reply>>>();
    std::future<CommandResult<Reply>> future = result->get_future();
    StartEncoded(command.name, wire::Encode(request), [this, result](const EncodedReplies& replies) {
      result->set_value(Decode<Reply>(replies));
      const std::lock_guard lock(listener_mutex_);
      if (listener_) listener_();
    });
    return future;
  }
  // Starts a background command and waits for it.
  template <typename Request, typename Reply>
  CommandResult<Reply> Run(BackgroundCommand<Request, Reply> command,
                           const std::type_identity_t<Request>& request = {}) {
    return Start(command, request).get();
  }
  // `listener` is called, on some other thread, after each background command's future has become ready.
  void SetCompletionListener(std::function<void()> listener) {
    const std::lock_guard lock(listener_mutex_);
    listener_ = std::move(listener);
  }

 protected:
  using EncodedReplies = StatusOr<std::vector<std::string>>;
  using Completion = std::function<void(const EncodedReplies&)>;

  virtual EncodedReplies CallEncoded(const char* name, std::string request) = 0;
  // Returns at once, and has `done` called when the last rank has replied.
  virtual void StartEncoded(const char* name, std::string request, Completion done) = 0;

 private:
  template <typename Reply>
  static CommandResult<Reply> Decode(const EncodedReplies& encoded) {
    if constexpr (std::is_void_v<Reply>) {
      return encoded.status();
    } else {
      if (!encoded.ok()) return encoded.status();
      std::vector<Reply> replies;
      replies.reserve(encoded->size());
      for (const std::string& bytes : *encoded) replies.push_back(wire::Decode<Reply>(bytes));
      return replies;
    }
  }

  int64_t step_commands_ = 0;
  std::mutex listener_mutex_;
  std::function<void()> listener_;
};

// Whether get() would return without waiting. False for a future that has no result to come.
template <typename T>
bool IsReady(const std::future<T>& future) {
  return future.valid() && future.wait_for(std::chrono::seconds(0)) == std::future_status::ready;
}

}  // namespace moiety
