#include "runtime/server/peer_users.h"

#include <absl/container/flat_hash_map.h>
#include <absl/strings/numbers.h>
#include <absl/strings/str_format.h>
#include <absl/strings/str_split.h>

#include <fstream>
#include <string>

namespace moiety {
namespace {

// A table is not a snapshot: one reading can skip a socket while others are being opened and closed.
constexpr int kReadings = 3;

// The connections that are still to be found, by "CLIENT SERVER" in the notation of TableNotation.
using Wanted = absl::flat_hash_map<std::string, size_t>;

// As /proc/net/tcp6 prints an address. An IPv4 one takes its IPv4-mapped form, as it does there for a dual-stack
// socket.
std::string TableNotation(const SocketAddress& address) {
  const uint32_t* words = address.v6.sin6_addr.s6_addr32;
  if (address.is_v4()) {
    return absl::StrFormat("%016X%08X%08X:%04X", 0, htonl(0xffff), address.v4.sin_addr.s_addr, address.port());
  }
  return absl::StrFormat("%08X%08X%08X%08X:%04X", words[0], words[1], words[2], words[3], address.port());
}

// `prefix` turns the table's addresses into TableNotation.
void ReadTable(const char* path, const std::string& prefix, Wanted& wanted, std::vector<std::optional<uid_t>>& users) {
  enum Column : uint8_t { kLocal = 1, kRemote = 2, kUid = 7, kInode = 9 };
  std::ifstream table(path);
  for (std::string line; !wanted.empty() && std::getline(table, line);) {
    const std::vector<absl::string_view> row = absl::StrSplit(line, ' ', absl::SkipEmpty());
    // A socket that its process has closed has no inode, and may be listed as root's.
    if (row.size() <= kInode || row[kInode] == "0") continue;
    const auto found = wanted.find(absl::StrCat(prefix, row[kLocal], " ", prefix, row[kRemote]));
    uid_t uid = 0;
    if (found == wanted.end() || !absl::SimpleAtoi(row[kUid], &uid)) continue;
    users[found->second] = uid;
    wanted.erase(found);
  }
}

}  // namespace

std::vector<std::optional<uid_t>> FindPeerUsers(const std::vector<Connection>& connections) {
  Wanted wanted;
  for (size_t i = 0; i < connections.size(); ++i) {
    const Connection& connection = connections[i];
    if (!connection.peer.is_loopback()) continue;
    wanted[absl::StrCat(TableNotation(connection.peer), " ", TableNotation(connection.local))] = i;
  }
  std::vector<std::optional<uid_t>> users(connections.size());
  for (int reading = 0; reading < kReadings && !wanted.empty(); ++reading) {
    ReadTable("/proc/net/tcp6", "", wanted, users);
    ReadTable("/proc/net/tcp", absl::StrFormat("%016X%08X", 0, htonl(0xffff)), wanted, users);
  }
  return users;
}

}  // namespace moiety
