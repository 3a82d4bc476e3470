// Finds the user behind a loopback connection: the owner of the client's socket, which Linux lists in /proc/net/tcp and
// /proc/net/tcp6. Those tables are used rather than netlink's sock_diag, which sandboxes and small kernels leave out.
#pragma once

#include <sys/types.h>

#include <optional>
#include <vector>

#include "runtime/server/addresses.h"

namespace moiety {

// The uid of each connection's peer. It is missing if the peer is not on loopback, has closed its socket, or cannot be
// looked up. Reading the tables takes milliseconds, so pass all waiting connections at once.
std::vector<std::optional<uid_t>> FindPeerUsers(const std::vector<Connection>& connections);

}  // namespace moiety
