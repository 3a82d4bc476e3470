// Where a server listens, and what clients should dial.
#pragma once

#include <string>

#include "core/status.h"

namespace moiety {

// Whether only this machine can reach `host`. An error if it does not resolve.
StatusOr<bool> IsLoopback(const std::string& host);

// Tries the address, and lets it go again.
Status CheckCanListen(const std::string& host, int port);

// `host` itself, unless it is a wildcard: then this machine's name, or else one of its addresses.
std::string ReachableHost(const std::string& host);

std::string JoinHostPort(const std::string& host, int port);

}  // namespace moiety
