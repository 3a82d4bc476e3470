// Network addresses: opening the sockets that a server listens on, and connecting to one.
// Error messages put `flag_prefix` before "host" and "port", as in "--metrics-port".
#pragma once

#include <netinet/in.h>

#include <optional>
#include <string>
#include <vector>

#include "core/status.h"

namespace moiety {

union SocketAddress {
  sockaddr_in6 v6;
  sockaddr_in v4;
  sockaddr any;

  bool is_v4() const { return any.sa_family == AF_INET; }
  bool is_loopback() const;
  bool is_wildcard() const;
  std::string text() const;  // In digits, without the port.
  int port() const { return ntohs(is_v4() ? v4.sin_port : v6.sin6_port); }
  socklen_t size() const { return is_v4() ? sizeof(v4) : sizeof(v6); }
};

// An accepted TCP connection.
struct Connection {
  int socket = -1;
  SocketAddress local = {};
  SocketAddress peer = {};
};

// The address that `text` spells in digits, if it does.
std::optional<SocketAddress> ParseAddress(const std::string& text);

// The address that a socket is bound to.
SocketAddress LocalAddress(int socket);

// Whether only this machine can reach `host`. An error if it does not resolve.
StatusOr<bool> IsLoopback(const std::string& host, const char* flag_prefix = "--");

// Non-blocking sockets that listen on one port at each address of `host`; at least one. The caller closes them.
StatusOr<std::vector<int>> Listen(const std::string& host, int port, const char* flag_prefix = "--");

// What Listen would refuse.
Status CheckCanListen(const std::string& host, int port, const char* flag_prefix = "--");

// A socket that is connected to `host`, and set up by MakeBlocking. The caller closes it.
StatusOr<int> Dial(const std::string& host, int port, double timeout_seconds);
// Makes a socket's calls block for at most that long, and send small messages at once.
void MakeBlocking(int socket, double timeout_seconds);

std::string JoinHostPort(const std::string& host, int port);

}  // namespace moiety
