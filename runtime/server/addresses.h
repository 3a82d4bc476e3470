// Where a server listens, and what clients should dial.
#pragma once

#include <string>

#include "core/status.h"

namespace moiety {

// Whether only this machine can reach `host`. An error if it does not resolve. Errors put `flags` before
// "host" and "port".
StatusOr<bool> IsLoopback(const std::string& host, const char* flags = "--");

// Tries the address, and lets it go again.
Status CheckCanListen(const std::string& host, int port, const char* flags = "--");

// `host` itself, unless it is a wildcard: then this machine's name, or else one of its addresses.
std::string ReachableHost(const std::string& host);

std::string JoinHostPort(const std::string& host, int port);

}  // namespace moiety
