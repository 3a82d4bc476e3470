#include "runtime/server/interfaces.h"

#include <ifaddrs.h>
#include <net/if.h>

#include <absl/strings/numbers.h>

#include <algorithm>
#include <bit>
#include <cstring>
#include <span>

#include "core/text.h"
#include "parallel/network.h"

namespace moiety {
namespace {

std::span<const uint8_t> BytesOf(const SocketAddress& address) {
  if (address.is_v4()) return {reinterpret_cast<const uint8_t*>(&address.v4.sin_addr), sizeof(in_addr)};
  return address.v6.sin6_addr.s6_addr;
}

SocketAddress Copied(const sockaddr& from) {
  SocketAddress address = {};
  std::memcpy(&address, &from, from.sa_family == AF_INET ? sizeof(sockaddr_in) : sizeof(sockaddr_in6));
  return address;
}

bool SharePrefix(const SocketAddress& a, const SocketAddress& b, int bits) {
  if (a.is_v4() != b.is_v4()) return false;
  for (int bit = 0; bit < bits; ++bit) {
    if (((BytesOf(a)[bit / 8] ^ BytesOf(b)[bit / 8]) & 0x80 >> bit % 8) != 0) return false;
  }
  return true;
}

}  // namespace

std::vector<InterfaceAddress> ListInterfaces() {
  std::vector<InterfaceAddress> found;
  ifaddrs* list = nullptr;
  if (getifaddrs(&list) != 0) return found;
  for (const ifaddrs* entry = list; entry != nullptr; entry = entry->ifa_next) {
    if (entry->ifa_addr == nullptr || entry->ifa_netmask == nullptr || (entry->ifa_flags & IFF_UP) == 0) continue;
    if (entry->ifa_addr->sa_family != AF_INET && entry->ifa_addr->sa_family != AF_INET6) continue;
    InterfaceAddress next = {entry->ifa_name, Copied(*entry->ifa_addr)};
    if (!next.address.is_v4() && IN6_IS_ADDR_LINKLOCAL(&next.address.v6.sin6_addr)) continue;
    const SocketAddress mask = Copied(*entry->ifa_netmask);
    for (const uint8_t byte : BytesOf(mask)) next.prefix_bits += std::popcount(byte);
    found.push_back(next);
  }
  freeifaddrs(list);
  std::stable_partition(found.begin(), found.end(),
                        [](const InterfaceAddress& entry) { return entry.address.is_v4(); });
  return found;
}

bool IsWildcard(const std::string& host) {
  const std::optional<SocketAddress> address = ParseAddress(host);
  return address && address->is_wildcard();
}

StatusOr<std::string> AddressOn(const std::string& interface) {
  const size_t slash = interface.find('/');
  const std::optional<SocketAddress> subnet = ParseAddress(interface.substr(0, slash));
  int bits = 0;
  if ((subnet || slash != std::string::npos) &&
      !(subnet && slash != std::string::npos && absl::SimpleAtoi(interface.substr(slash + 1), &bits) && bits >= 0 &&
        bits <= 8 * std::ssize(BytesOf(*subnet)))) {
    return Invalid("--interface must be a name such as ib0, or a subnet such as 192.0.2.0/24, not ", Quoted(interface));
  }
  std::string known;
  for (const InterfaceAddress& entry : ListInterfaces()) {
    if (subnet ? SharePrefix(entry.address, *subnet, bits) : entry.name == interface) return entry.address.text();
    absl::StrAppend(&known, known.empty() ? "" : ", ", entry.name, " ", entry.address.text(), "/", entry.prefix_bits);
  }
  return Invalid(HostName(), " has no address on --interface ", Quoted(interface), "; it has ", known);
}

std::optional<std::string> AddressBeside(const std::string& other) {
  const std::optional<SocketAddress> address = ParseAddress(other);
  for (const InterfaceAddress& entry : ListInterfaces()) {
    if (address && SharePrefix(entry.address, *address, entry.prefix_bits)) return entry.address.text();
  }
  return std::nullopt;
}

std::string ReachableHost(const std::string& host) {
  if (!IsWildcard(host)) return host;
  if (std::string name = HostName(); !IsLoopback(name).value_or(true)) return name;
  for (const InterfaceAddress& entry : ListInterfaces()) {
    if (entry.address.is_v4() && !entry.address.is_loopback()) return entry.address.text();
  }
  return "127.0.0.1";
}

}  // namespace moiety
