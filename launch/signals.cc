#include "launch/signals.h"

#include <semaphore.h>

#include <atomic>
#include <csignal>

namespace moiety {
namespace {

sem_t arrived;
std::atomic<int> last_signal = 0;

void OnSignal(int number) {
  last_signal = number;
  sem_post(&arrived);
}

const char* SignalName(int number) {
  if (number == SIGINT) return "SIGINT";
  return number == SIGTERM ? "SIGTERM" : "SIGUSR1";
}

}  // namespace

SignalWatch::SignalWatch(std::function<void(const char*)> handler, std::chrono::duration<double> delay) {
  sem_init(&arrived, 0, 0);
  for (const int number : {SIGTERM, SIGINT, SIGUSR1}) {
    struct sigaction action = {};
    action.sa_handler = OnSignal;
    action.sa_flags = static_cast<int>(SA_RESTART | (number == SIGINT ? SA_RESETHAND : 0));
    sigaction(number, &action, nullptr);
  }
  thread_ = std::thread([handler = std::move(handler), delay, ended = ended_.get_future()] {
    while (sem_wait(&arrived) != 0) continue;
    if (ended.wait_for(delay) == std::future_status::timeout) handler(SignalName(last_signal));
  });
}

SignalWatch::~SignalWatch() {
  ended_.set_value();
  sem_post(&arrived);
  thread_.join();
}

}  // namespace moiety
