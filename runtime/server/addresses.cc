#include "runtime/server/addresses.h"

#include <arpa/inet.h>
#include <ifaddrs.h>
#include <net/if.h>
#include <netdb.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <cstring>
#include <vector>

#include "core/text.h"

namespace moiety {
namespace {

// Never empty.
StatusOr<std::vector<SocketAddress>> Resolve(const std::string& host, const char* flag_prefix = "--") {
  const std::string bare = host.starts_with('[') && host.ends_with(']') ? host.substr(1, host.size() - 2) : host;
  const addrinfo hints = {.ai_socktype = SOCK_STREAM};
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

// The IPv4 address of the first interface that is up and is not loopback, or else 127.0.0.1.
std::string FirstOutsideAddress() {
  ifaddrs* interfaces = nullptr;
  std::array<char, INET_ADDRSTRLEN> text = {"127.0.0.1"};
  if (getifaddrs(&interfaces) != 0) return text.data();
  for (const ifaddrs* entry = interfaces; entry != nullptr; entry = entry->ifa_next) {
    if (entry->ifa_addr == nullptr || entry->ifa_addr->sa_family != AF_INET) continue;
    if ((entry->ifa_flags & (IFF_UP | IFF_LOOPBACK)) != IFF_UP) continue;
    inet_ntop(AF_INET, &reinterpret_cast<const sockaddr_in*>(entry->ifa_addr)->sin_addr, text.data(), text.size());
    break;
  }
  freeifaddrs(interfaces);
  return text.data();
}

}  // namespace

bool SocketAddress::is_loopback() const {
  if (!is_v4() && !IN6_IS_ADDR_V4MAPPED(&v6.sin6_addr)) return IN6_IS_ADDR_LOOPBACK(&v6.sin6_addr);
  return ntohl(is_v4() ? v4.sin_addr.s_addr : v6.sin6_addr.s6_addr32[3]) >> 24 == IN_LOOPBACKNET;
}

bool SocketAddress::is_wildcard() const {
  return is_v4() ? v4.sin_addr.s_addr == INADDR_ANY : IN6_IS_ADDR_UNSPECIFIED(&v6.sin6_addr);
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

std::string ReachableHost(const std::string& host) {
  const StatusOr<std::vector<SocketAddress>> addresses = Resolve(host);
  if (!addresses.ok() || !addresses->front().is_wildcard()) return host;
  std::array<char, 256> name = {};
  gethostname(name.data(), name.size() - 1);
  return IsLoopback(name.data()).value_or(true) ? FirstOutsideAddress() : name.data();
}

std::string JoinHostPort(const std::string& host, int port) {
  const bool bare_v6 = host.find(':') != std::string::npos && !host.starts_with('[');
  return bare_v6 ? absl::StrCat("[", host, "]:", port) : absl::StrCat(host, ":", port);
}

}  // namespace moiety
