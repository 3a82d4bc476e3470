#include "runtime/server/acceptor.h"

#include <netinet/tcp.h>
#include <poll.h>
#include <sys/eventfd.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <chrono>
#include <cstring>

#include "core/log.h"

namespace moiety {
namespace {

using Clock = std::chrono::steady_clock;

constexpr rlim_t kMostDescriptors = 65536;
constexpr int kMostReservedDescriptors = 1024;
constexpr int kMostAcceptsAtOnce = 256;
constexpr auto kRetryPause = std::chrono::milliseconds(50);
constexpr auto kWarningPause = std::chrono::minutes(1);

// A connection is kept only if its descriptor's number is below this. The kernel always hands out the lowest free
// number, so that bounds the connections without tracking when each closes, and reserves the numbers above it.
int DescriptorCeiling(Acceptor::Purpose purpose) {
  rlimit limit = {};
  getrlimit(RLIMIT_NOFILE, &limit);
  const int descriptors = static_cast<int>(std::min(limit.rlim_cur, kMostDescriptors));
  const int reserved = std::min(descriptors / 4, kMostReservedDescriptors);
  return descriptors - (purpose == Acceptor::Purpose::kMetrics ? reserved / 2 : reserved);
}

struct Arrivals {
  std::vector<Connection> connections;
  bool turned_away = false;
  int error = 0;  // The errno of a failed accept.
};

void AcceptWaiting(int listening, int ceiling, Arrivals& arrivals) {
  for (int i = 0; i < kMostAcceptsAtOnce; ++i) {
    Connection connection;
    socklen_t size = sizeof(connection.peer);
    connection.socket = accept4(listening, &connection.peer.any, &size, SOCK_NONBLOCK | SOCK_CLOEXEC);
    if (connection.socket < 0) {
      if (errno != EAGAIN && errno != EINTR && errno != ECONNABORTED) arrivals.error = errno;
      return;
    }
    if (connection.socket >= ceiling) {
      close(connection.socket);
      arrivals.turned_away = true;
      continue;
    }
    const int on = 1;
    setsockopt(connection.socket, IPPROTO_TCP, TCP_NODELAY, &on, sizeof(on));
    connection.local = LocalAddress(connection.socket);
    arrivals.connections.push_back(connection);
  }
}

}  // namespace

void RaiseDescriptorLimit() {
  rlimit limit = {};
  getrlimit(RLIMIT_NOFILE, &limit);
  limit.rlim_cur = std::max(limit.rlim_cur, std::min(limit.rlim_max, kMostDescriptors));
  setrlimit(RLIMIT_NOFILE, &limit);
}

StatusOr<std::unique_ptr<Acceptor>> Acceptor::Start(const std::string& host, int port, Purpose purpose,
                                                    Handler handler) {
  const int stop_event = eventfd(0, EFD_CLOEXEC);
  if (stop_event < 0) return ErrnoError("cannot listen on " + JoinHostPort(host, port));
  StatusOr<std::vector<int>> listening = Listen(host, port, purpose == Purpose::kMetrics ? "--metrics-" : "--");
  if (!listening.ok()) {
    close(stop_event);
    return listening.status();
  }
  return std::make_unique<Acceptor>(*std::move(listening), stop_event, purpose, std::move(handler));
}

Acceptor::Acceptor(std::vector<int> listening, int stop_event, Purpose purpose, Handler handler)
    : listening_(std::move(listening)),
      stop_event_(stop_event),
      purpose_(purpose),
      handler_(std::move(handler)),
      thread_([this] { Run(); }) {}

Acceptor::~Acceptor() {
  eventfd_write(stop_event_, 1);
  thread_.join();
  close(stop_event_);
  for (const int socket : listening_) close(socket);
}

void Acceptor::Run() const {
  std::vector<pollfd> watched = {{.fd = stop_event_, .events = POLLIN}};
  for (const int socket : listening_) watched.push_back({.fd = socket, .events = POLLIN});
  Clock::time_point next_warning = Clock::now();
  while (poll(watched.data(), watched.size(), -1) < 0 || watched.front().revents == 0) {
    const int ceiling = DescriptorCeiling(purpose_);
    Arrivals arrivals;
    for (const int socket : listening_) AcceptWaiting(socket, ceiling, arrivals);
    if (!arrivals.connections.empty()) handler_(arrivals.connections);

    if ((arrivals.turned_away || arrivals.error != 0) && Clock::now() >= next_warning) {
      next_warning = Clock::now() + kWarningPause;
      LogWarning("port ", port(), " takes no new connections for now: ",
                 arrivals.error != 0 ? std::strerror(arrivals.error) : absl::StrCat(ceiling, " files are open"),
                 "; let clients share connections, or raise the hard limit on open files (ulimit -Hn)");
    }
    if (arrivals.error != 0) std::this_thread::sleep_for(kRetryPause);
  }
}

}  // namespace moiety
