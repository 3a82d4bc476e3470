// Turns SIGTERM, SIGINT and SIGUSR1 into a call on an ordinary thread, where the handler may lock, allocate and log.
#pragma once

#include <chrono>
#include <functional>
#include <future>
#include <thread>

namespace moiety {

// Only one may exist at a time. From the first one on, these signals no longer end the process, except that a second
// SIGINT does.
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
