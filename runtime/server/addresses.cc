#include "runtime/server/addresses.h"

#include <arpa/inet.h>
#include <fcntl.h>
#include <netdb.h>
#include <netinet/tcp.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <cmath>
#include <cstring>
#include <vector>

#include "core/text.h"

namespace moiety {
namespace {

// Never empty.
StatusOr<std::vector<SocketAddress>> Resolve(const std::string& host, const char* flag_prefix = "--", int flags = 0) {
  const std::string bare = host.starts_with('[') && host.ends_with(']') ? host.substr(1, host.size() - 2) : host;
  const addrinfo hints = {.ai_flags = flags, .ai_socktype = SOCK_STREAM};
  addrinfo* found = nullptr;
  if (const int error = getaddrinfo(bare.c_str(), nullptr, &hints, &found); error != 0) {
    return Invalid(flag_prefix, "host ", Quoted(host), " is no name or address (the port goes in ", flag_prefix,
                   "port): ", gai_strerror(error));
  }
  std::vector<SocketAddress> addresses;
  for (const addrinfo* entry = found; entry != nullptr; entry = entry->ai_next) {
    const auto same = [entry](const SocketAddress& known) {  // /etc/hosts may list an address twice.
      return std::memcmp(&known.any, entry->ai_addr, entry->ai_addrlen) == 0;
    };
    if (std::ranges::none_of(addresses, same))
      std::memcpy(&addresses.emplace_back(), entry->ai_addr, entry->ai_addrlen);
  }
  freeaddrinfo(found);
  return addresses;
}

// Returns the socket, or minus errno.
int ListenAt(SocketAddress address, int port) {
  (address.is_v4() ? address.v4.sin_port : address.v6.sin6_port) = htons(port);
  const int opened = socket(address.any.sa_family, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
  if (opened < 0) return -errno;
  const int on = 1;
  const int off = 0;
  setsockopt(opened, SOL_SOCKET, SO_REUSEADDR, &on, sizeof(on));
  if (!address.is_v4()) setsockopt(opened, IPPROTO_IPV6, IPV6_V6ONLY, &off, sizeof(off));
  if (bind(opened, &address.any, address.size()) == 0 && listen(opened, SOMAXCONN) == 0) return opened;
  const int error = errno;
  close(opened);
  return -error;
}

// A wildcard stands for IPv4 and IPv6 alike, since the machine's name, which clients are given, may resolve to either.
int ListenEverywhere(int port) {
  const int both = ListenAt({.v6 = {.sin6_family = AF_INET6}}, port);
  return both >= 0 || both == -EADDRINUSE ? both : ListenAt({.v4 = {.sin_family = AF_INET}}, port);
}

}  // namespace

bool SocketAddress::is_loopback() const {
  if (!is_v4() && !IN6_IS_ADDR_V4MAPPED(&v6.sin6_addr)) return IN6_IS_ADDR_LOOPBACK(&v6.sin6_addr);
  return ntohl(is_v4() ? v4.sin_addr.s_addr : v6.sin6_addr.s6_addr32[3]) >> 24 == IN_LOOPBACKNET;
}

bool SocketAddress::is_wildcard() const {
  return is_v4() ? v4.sin_addr.s_addr == INADDR_ANY : IN6_IS_ADDR_UNSPECIFIED(&v6.sin6_addr);
}

std::string SocketAddress::text() const {
  std::array<char, INET6_ADDRSTRLEN> digits = {};
  inet_ntop(any.sa_family, is_v4() ? static_cast<const void*>(&v4.sin_addr) : &v6.sin6_addr, digits.data(),
            digits.size());
  return digits.data();
}

std::optional<SocketAddress> ParseAddress(const std::string& text) {
  const StatusOr<std::vector<SocketAddress>> addresses = Resolve(text, "--", AI_NUMERICHOST);
  return addresses.ok() ? std::optional(addresses->front()) : std::nullopt;
}

SocketAddress LocalAddress(int socket) {
  SocketAddress address = {};
  socklen_t size = sizeof(address);
  getsockname(socket, &address.any, &size);
  return address;
}

StatusOr<bool> IsLoopback(const std::string& host, const char* flag_prefix) {
  ASSIGN_OR_RETURN(const std::vector<SocketAddress> addresses, Resolve(host, flag_prefix));
  return std::ranges::all_of(addresses, [](const SocketAddress& address) { return address.is_loopback(); });
}

StatusOr<std::vector<int>> Listen(const std::string& host, int port, const char* flag_prefix) {
  ASSIGN_OR_RETURN(const std::vector<SocketAddress> addresses, Resolve(host, flag_prefix));
  std::vector<int> sockets;
  int error = 0;
  for (const SocketAddress& address : addresses) {
    const int shared_port = sockets.empty() ? port : LocalAddress(sockets.front()).port();
    const int opened = address.is_wildcard() ? ListenEverywhere(shared_port) : ListenAt(address, shared_port);
    if (opened >= 0) {
      sockets.push_back(opened);
    } else if (error != EADDRINUSE) {
      error = -opened;
    }
  }
  // One of a name's addresses is enough, but another server on any of them would get some of our clients.
  if (!sockets.empty() && error != EADDRINUSE) return sockets;
  for (const int socket : sockets) close(socket);
  return Invalid("cannot listen on ", JoinHostPort(host, port), ": ", std::strerror(error),
                 error == EADDRINUSE ? absl::StrCat("; choose another ", flag_prefix, "port, or 0 for a free one")
                                     : absl::StrCat("; check ", flag_prefix, "host and ", flag_prefix, "port"));
}

Status CheckCanListen(const std::string& host, int port, const char* flag_prefix) {
  ASSIGN_OR_RETURN(const std::vector<int> sockets, Listen(host, port, flag_prefix));
  for (const int socket : sockets) close(socket);
  return OkStatus();
}

StatusOr<int> Dial(const std::string& host, int port, double timeout_seconds) {
  const StatusOr<std::vector<SocketAddress>> addresses = Resolve(host);
  if (!addresses.ok()) return absl::NotFoundError(absl::StrCat("the name ", Quoted(host), " does not resolve"));
  Status status;
  for (SocketAddress address : *addresses) {
    (address.is_v4() ? address.v4.sin_port : address.v6.sin6_port) = htons(port);
    const int opened = socket(address.any.sa_family, SOCK_STREAM | SOCK_CLOEXEC, 0);
    MakeBlocking(opened, timeout_seconds);
    if (connect(opened, &address.any, address.size()) == 0) return opened;
    if (errno == EINPROGRESS) errno = ETIMEDOUT;
    status = ErrnoError(absl::StrCat("connecting to ", JoinHostPort(address.text(), port)));
    close(opened);
  }
  return status;
}

void MakeBlocking(int socket, double timeout_seconds) {
  const timeval timeout = {static_cast<time_t>(std::ceil(timeout_seconds)), 0};
  const int on = 1;
  fcntl(socket, F_SETFL, 0);
  setsockopt(socket, SOL_SOCKET, SO_RCVTIMEO, &timeout, sizeof(timeout));
  setsockopt(socket, SOL_SOCKET, SO_SNDTIMEO, &timeout, sizeof(timeout));
  setsockopt(socket, IPPROTO_TCP, TCP_NODELAY, &on, sizeof(on));
}

std::string JoinHostPort(const std::string& host, int port) {
  const bool bare_v6 = host.find(':') != std::string::npos && !host.starts_with('[');
  return bare_v6 ? absl::StrCat("[", host, "]:", port) : absl::StrCat(host, ":", port);
}

}  // namespace moiety
