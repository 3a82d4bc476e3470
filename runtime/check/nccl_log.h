// Which transport NCCL chose for each pair of ranks. It tells that only in its log, so `moiety check` reads the log.
#pragma once

#include <set>
#include <string>
#include <tuple>
#include <vector>

namespace moiety {

class NcclLog {
 public:
  // Sends the log to a file in memory, unless the user has asked for it. Make it before NCCL's first call.
  NcclLog();
  NcclLog(const NcclLog&) = delete;
  NcclLog& operator=(const NcclLog&) = delete;
  ~NcclLog();

  // This rank's log so far, or "" if the user has it.
  std::string Read() const;

 private:
  std::string path() const;

  int file_ = -1;
};

// One connection of a communicator.
struct NcclConnection {
  int from = 0;
  int to = 0;
  std::string transport;  // Such as "P2P/CUMEM", "SHM/direct", "NET/Socket" or "NET/IB/GDRDMA".

  bool operator==(const NcclConnection&) const = default;
  bool operator<(const NcclConnection& other) const {
    return std::tie(from, to, transport) < std::tie(other.from, other.to, other.transport);
  }
};

// Those that `log` names, each once.
std::vector<NcclConnection> ParseNcclConnections(const std::string& log);

// What is wrong with using `transports` between hosts, or "".
std::string NcclNetworkWarning(const std::set<std::string>& transports, bool has_infiniband);

}  // namespace moiety
