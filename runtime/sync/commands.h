// What the coordinator asks of every rank about a push. Each argument is a PushCommand.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <tuple>
#include <vector>

#include "runtime/sync/base_stage.h"
#include "runtime/sync/manifest.h"

namespace moiety {

inline constexpr const char* kPushCommand = "push";

enum class PushStep : uint8_t {
  // These run on the main thread.
  kOpen,   // PushTarget.
  kPoll,   // Replies with the job's reply, once, when it is done.
  kIdle,   // Host leaders reply with Inbox::IdleSeconds.
  kKeep,   // An adapter's id.
  kApply,  // Base weights go live.
  kDrop,   // Calls the job off. Replies only when it has ended and the push is gone.
  // These start a job on another thread, and reply as kPoll does.
  kDeclare,   // DeclareOrder -> DeclareReply.
  kReserve,   // A ReserveOrder per host -> HostLayout from host leaders.
  kSeal,      // -> HostLayout from host leaders.
  kStage,     // A HostLayout per host -> this rank's part of each delta's checksum.
  kChecksum,  // MatrixIds -> RegionChecksums.
};

struct PushCommand {
  PushStep step = PushStep::kPoll;
  std::string id;
  std::string argument;

  static auto Fields(auto& self) { return std::tie(self.step, self.id, self.argument); }
};

using PushReply = std::optional<std::string>;

struct DeclareOrder {
  std::vector<TensorSpec> specs;
  bool last = false;  // What is missing now is an error.

  static auto Fields(auto& self) { return std::tie(self.specs, self.last); }
};

struct DeclareReply {
  Needs needs;
  int64_t host_bytes = 0;  // That this rank will take to stage what is declared.

  static auto Fields(auto& self) { return std::tie(self.needs, self.host_bytes); }
};

// The replies of a host's ranks, taken together.
struct ReserveOrder {
  std::vector<uint8_t> needed;
  int64_t host_bytes = 0;

  static auto Fields(auto& self) { return std::tie(self.needed, self.host_bytes); }
};

// For every rank the number of its host, counting in the order of the leaders.
inline std::vector<int> HostNumbers(const std::vector<int>& host_leaders) {
  std::vector<int> hosts(host_leaders.size());
  int count = 0;
  for (int rank = 0; rank < std::ssize(hosts); ++rank) {
    hosts[rank] = host_leaders[rank] == rank ? count++ : hosts[host_leaders[rank]];
  }
  return hosts;
}

}  // namespace moiety
