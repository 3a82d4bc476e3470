#include "runtime/server/peer_users.h"

#include <gtest/gtest.h>
#include <poll.h>
#include <sys/fsuid.h>
#include <unistd.h>

#include <random>
#include <utility>

namespace moiety {
namespace {

// The same address for a dual-stack socket, which is what gRPC's clients use.
SocketAddress Mapped(const SocketAddress& address) {
  if (!address.is_v4()) return address;
  SocketAddress mapped = {.v6 = {.sin6_family = AF_INET6, .sin6_port = address.v4.sin_port}};
  mapped.v6.sin6_addr.s6_addr32[2] = htonl(0xffff);
  mapped.v6.sin6_addr.s6_addr32[3] = address.v4.sin_addr.s_addr;
  return mapped;
}

// Returns the client's socket, which belongs to `uid`, and the server's view of the connection.
std::pair<int, Connection> Connect(int listening, const SocketAddress& address, uid_t uid) {
  setfsuid(uid);
  const int client = socket(address.any.sa_family, SOCK_STREAM, 0);
  setfsuid(geteuid());
  EXPECT_EQ(connect(client, &address.any, address.size()), 0);
  pollfd waiting = {.fd = listening, .events = POLLIN};
  EXPECT_EQ(poll(&waiting, 1, 10'000), 1);
  Connection connection;
  socklen_t size = sizeof(connection.peer);
  connection.socket = accept(listening, &connection.peer.any, &size);
  connection.local = LocalAddress(connection.socket);
  return {client, connection};
}

TEST(PeerUsers, EachOpenConnectionHasItsUserAndAClosedOneHasNone) {
  std::vector<int> listening = *Listen("127.0.0.1", 0);
  const StatusOr<std::vector<int>> v6 = Listen("::1", 0);
  if (v6.ok()) listening.push_back(v6->front());

  std::mt19937 random(1);
  std::vector<int> sockets = listening;
  std::vector<Connection> connections;
  std::vector<std::optional<uid_t>> expected;
  for (int i = 0; i < 200; ++i) {
    const int server = listening[random() % listening.size()];
    const SocketAddress address = v6.ok() && random() % 2 == 0 ? Mapped(LocalAddress(server)) : LocalAddress(server);
    const uid_t uid = geteuid() == 0 ? 1000 * (random() % 4) : geteuid();  // Only root can make another user's socket.
    const auto [client, connection] = Connect(server, address, uid);
    connections.push_back(connection);
    sockets.push_back(connection.socket);
    if (random() % 4 == 0) {
      close(client);  // The kernel now lists it as root's, whoever made it.
      expected.emplace_back();
    } else {
      sockets.push_back(client);
      expected.emplace_back(uid);
    }
  }
  EXPECT_EQ(FindPeerUsers(connections), expected);
  for (const int socket : sockets) close(socket);
}

}  // namespace
}  // namespace moiety
