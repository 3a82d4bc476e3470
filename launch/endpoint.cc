#include "launch/endpoint.h"

#include <algorithm>
#include <vector>

#include "core/log.h"
#include "runtime/server/interfaces.h"

namespace moiety {
namespace {

StatusOr<std::string> HostOnInterface(const std::string& host, const std::string& interface) {
  if (host != ServerOptions().host && !IsWildcard(host)) {
    return Invalid("--interface chooses every host's address, so it cannot go with --host ", host);
  }
  return AddressOn(interface);
}

// Where --host is one address of the first host, the others keep to the same subnet. A TLS certificate may
// list them only by name, and a name may lead to any of their addresses, so with TLS they listen on all.
std::string HostBesideFirst(const ServerOptions& options, const World& world) {
  const bool first_host = world.host_leaders()[world.rank()] == 0;
  if (first_host || IsWildcard(options.host) || IsLoopback(options.host).value_or(false)) return options.host;
  const bool by_subnet = ParseAddress(options.host).has_value() && options.ssl_certfile.empty();
  return by_subnet ? AddressBeside(options.host).value_or("0.0.0.0") : "0.0.0.0";
}

}  // namespace

StatusOr<ServerOptions> EndpointOfHost(ServerOptions options, const std::string& interface, World& world) {
  const std::string asked = options.host;
  const StatusOr<std::string> host =
      interface.empty() ? HostBesideFirst(options, world) : HostOnInterface(asked, interface);
  RETURN_IF_ERROR(world.Agree(host.status()));
  options.host = *host;
  if (world.rank() != 0) options.port = 0;
  const std::vector<std::string> hosts = world.AllGather(*host);
  if (!IsWildcard(asked) && std::ranges::any_of(hosts, IsWildcard)) {
    LogWarning("--host ", asked, " is the first host's, and others take pushes on all their addresses; --interface ",
               "keeps every host to one network");
  }
  if (world.host_size() < world.size() && IsLoopback(*host).value_or(false)) {
    LogWarning("every host listens on its own loopback, so a push cannot reach them all; pass --host or --interface, ",
               "and keys, for that");
  }
  return options;
}

}  // namespace moiety
