// SIGTERM, SIGINT and SIGUSR1 as a call on an ordinary thread.
#pragma once

#include <chrono>
#include <functional>
#include <future>
#include <thread>

namespace moiety {

// One at a time. Once one has existed, these signals no longer end the process by themselves, but for a second SIGINT.
class SignalWatch {
 public:
  // Calls `handler` with the first signal's name, `delay` after it, unless the watch has ended by then.
  explicit SignalWatch(std::function<void(const char*)> handler, std::chrono::duration<double> delay = {});
  SignalWatch(const SignalWatch&) = delete;
  SignalWatch& operator=(const SignalWatch&) = delete;
  ~SignalWatch();

 private:
  std::promise<void> ended_;
  std::thread thread_;
};

}  // namespace moiety
