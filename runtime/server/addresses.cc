#include "runtime/server/addresses.h"

#include <arpa/inet.h>
#include <ifaddrs.h>
#include <net/if.h>
#include <netdb.h>
#include <unistd.h>

#include <absl/cleanup/cleanup.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <cstring>
#include <vector>

#include "core/text.h"

namespace moiety {
namespace {

union Address {
  sockaddr any;
  sockaddr_in v4;
  sockaddr_in6 v6;

  bool is_v4() const { return any.sa_family == AF_INET; }
  bool loopback() const {
    return is_v4() ? ntohl(v4.sin_addr.s_addr) >> 24 == IN_LOOPBACKNET : IN6_IS_ADDR_LOOPBACK(&v6.sin6_addr);
  }
  bool wildcard() const { return is_v4() ? v4.sin_addr.s_addr == INADDR_ANY : IN6_IS_ADDR_UNSPECIFIED(&v6.sin6_addr); }
};

// Never empty.
StatusOr<std::vector<Address>> Resolve(const std::string& host, int port = 0, const char* flags = "--") {
  const std::string bare = host.starts_with('[') && host.ends_with(']') ? host.substr(1, host.size() - 2) : host;
  const addrinfo hints = {.ai_flags = AI_NUMERICSERV, .ai_socktype = SOCK_STREAM};
  addrinfo* found = nullptr;
  if (const int error = getaddrinfo(bare.c_str(), std::to_string(port).c_str(), &hints, &found); error != 0) {
    return Invalid(flags, "host ", Quoted(host), " is no name or address (the port goes in ", flags,
                   "port): ", gai_strerror(error));
  }
  std::vector<Address> addresses;
  for (const addrinfo* entry = found; entry != nullptr; entry = entry->ai_next) {
    std::memcpy(&addresses.emplace_back(), entry->ai_addr, entry->ai_addrlen);
  }
  freeaddrinfo(found);
  return addresses;
}

// Returns errno, or 0.
int TryBind(const Address& address) {
  const int probe = socket(address.any.sa_family, SOCK_STREAM | SOCK_CLOEXEC, 0);
  if (probe < 0) return errno;
  const absl::Cleanup closer = [probe] { close(probe); };
  const int on = 1;
  setsockopt(probe, SOL_SOCKET, SO_REUSEADDR, &on, sizeof(on));
  return bind(probe, &address.any, address.is_v4() ? sizeof(address.v4) : sizeof(address.v6)) == 0 ? 0 : errno;
}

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

StatusOr<bool> IsLoopback(const std::string& host, const char* flags) {
  ASSIGN_OR_RETURN(const std::vector<Address> addresses, Resolve(host, 0, flags));
  return std::ranges::all_of(addresses, [](const Address& address) { return address.loopback(); });
}

Status CheckCanListen(const std::string& host, int port, const char* flags) {
  ASSIGN_OR_RETURN(const std::vector<Address> addresses, Resolve(host, port, flags));
  std::vector<int> errors;
  errors.reserve(addresses.size());
  for (const Address& address : addresses) errors.push_back(TryBind(address));
  // One of a name's addresses will do, but another server on any of them would get some of our clients.
  const bool in_use = std::ranges::count(errors, EADDRINUSE) > 0;
  if (!in_use && std::ranges::count(errors, 0) > 0) return OkStatus();
  return Invalid("cannot listen on ", JoinHostPort(host, port), ": ", std::strerror(in_use ? EADDRINUSE : errors[0]),
                 in_use ? absl::StrCat("; choose another ", flags, "port, or 0 for a free one")
                        : absl::StrCat("; check ", flags, "host and ", flags, "port"));
}

std::string ReachableHost(const std::string& host) {
  const StatusOr<std::vector<Address>> addresses = Resolve(host);
  if (!addresses.ok() || !addresses->front().wildcard()) return host;
  std::array<char, 256> name = {};
  gethostname(name.data(), name.size() - 1);
  return IsLoopback(name.data()).value_or(true) ? FirstOutsideAddress() : name.data();
}

std::string JoinHostPort(const std::string& host, int port) {
  const bool bare_v6 = host.find(':') != std::string::npos && !host.starts_with('[');
  return bare_v6 ? absl::StrCat("[", host, "]:", port) : absl::StrCat(host, ":", port);
}

}  // namespace moiety
