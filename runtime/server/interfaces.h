// This machine's network interfaces: finding its address on a given network, and the name to give to its clients.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "runtime/server/addresses.h"

namespace moiety {

// One address of an interface.
struct InterfaceAddress {
  std::string name;
  SocketAddress address = {};
  int prefix_bits = 0;  // Of its subnet.
};

// Those of the interfaces that are up, IPv4 before IPv6. IPv6's link-local ones are left out.
std::vector<InterfaceAddress> ListInterfaces();

// Whether `host` is 0.0.0.0 or ::.
bool IsWildcard(const std::string& host);

// This machine's address on the value of --interface: a name such as "ib0", or a subnet such as "192.0.2.0/24".
StatusOr<std::string> AddressOn(const std::string& interface);
// This machine's address in the subnet that also has the address `other`.
std::optional<std::string> AddressBeside(const std::string& other);

// `host` itself, unless it is a wildcard: then this machine's name, or else one of its addresses.
std::string ReachableHost(const std::string& host);

}  // namespace moiety
