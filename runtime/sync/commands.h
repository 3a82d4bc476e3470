// The rank commands with which a Transaction on rank 0 takes one push through the RankSync of every rank.
//
// All but one are background commands, so generation goes on during them. They come one at a time for each push, except
// that kCancelPush may come at any moment, and kReportIdleSeconds during kStageBatch.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "runtime/adapters/registry.h"
#include "runtime/engine/command.h"
#include "runtime/sync/base_stage.h"
#include "runtime/sync/checksum.h"
#include "runtime/sync/inbox.h"
#include "runtime/sync/manifest.h"

namespace moiety {

// A request about the open push `id`.
template <typename Body = NoRequest>
struct ForPush {
  std::string id;
  Body body;
};

struct OpenOrder {
  PushTarget target;
  BaseWrite write = BaseWrite::kStaged;
  int64_t spare_device_bytes = 0;  // That each rank may take to stage base weights.
};

struct DeclareOrder {
  std::vector<TensorSpec> specs;
  bool last = false;  // No more tensors will be declared, so one that is still missing is an error.
};

struct DeclareReply {
  Needs needs;
  int64_t host_bytes = 0;       // That this rank will take to stage the base weights declared so far.
  int64_t adapter_bytes = 0;    // Of all tensors of an adapter, once the last has been declared.
  bool has_draft_head = false;  // Among the base weights declared so far.
};

// What the ranks of one host need, taken together.
struct ReserveOrder {
  std::vector<uint8_t> needed;  // For each tensor just declared.
  int64_t host_bytes = 0;
  bool on_device = false;  // Put the tensors in the DeviceInbox, if it has room.
};

struct StageReply {
  StagedBatch base;
  std::string first_base_copy;  // The name of an adapter's first tensor that copies a base weight, if it has any.
  double seconds = 0;
};

struct KeepOrder {
  uint64_t adapter_id = 0;
  std::vector<uint8_t> copies_differ;
};

inline constexpr BackgroundCommand<ForPush<OpenOrder>> kOpenPush{"open push"};
// Checks the names, types and shapes of the next tensors.
inline constexpr BackgroundCommand<ForPush<DeclareOrder>, DeclareReply> kDeclareTensors{"declare tensors"};

// Whether this rank can use its host's DeviceInbox. The request has each host's reply to kOfferDeviceInbox.
inline constexpr BackgroundCommand<ForPush<std::vector<std::string>>, uint8_t> kTryDeviceInbox{"try device inbox"};

// Only each host's first rank answers these four; the others reply with nothing.
// See DeviceInbox::Offer.
inline constexpr BackgroundCommand<ForPush<>, std::optional<std::string>> kOfferDeviceInbox{"offer device inbox"};
// Makes room for the tensors just declared. The request has an entry for each host.
inline constexpr BackgroundCommand<ForPush<std::vector<ReserveOrder>>, std::optional<HostLayout>> kReserveStaging{
    "reserve staging"};
// The seconds since a chunk last arrived, or the error that a chunk met.
inline constexpr BackgroundCommand<ForPush<>, std::optional<double>> kReportIdleSeconds{"report idle seconds"};
// Ends the batch that has been uploaded, so that its bytes can no longer change.
inline constexpr BackgroundCommand<ForPush<>, std::optional<HostLayout>> kSealBatch{"seal batch"};

// Checks and converts the sealed batch. The request has an entry for each host.
inline constexpr BackgroundCommand<ForPush<std::vector<HostLayout>>, StageReply> kStageBatch{"stage batch"};
// For an adapter: AdapterStore::CompareCopies, then AdapterStore::Keep.
inline constexpr BackgroundCommand<ForPush<>, std::vector<uint8_t>> kCompareBaseCopies{"compare base copies"};
inline constexpr BackgroundCommand<ForPush<KeepOrder>, AdapterSummary> kKeepAdapter{"keep adapter"};
// For base weights: copies what has been staged over the live weights, and waits for the device.
inline constexpr StepCommand<ForPush<>> kApplyBase{"apply base weights"};

// Makes a kStageBatch that is running, or any later one, fail soon.
inline constexpr BackgroundCommand<ForPush<>> kCancelPush{"cancel push"};
inline constexpr BackgroundCommand<ForPush<>> kClosePush{"close push"};

// Belongs to no push; see ReadChecksums in base_reading.h.
inline constexpr BackgroundCommand<std::vector<MatrixId>, std::vector<RegionChecksum>> kChecksumBase{"checksum base"};

// For every rank, the number of its host. Hosts are numbered in the order of their first ranks.
inline std::vector<int> HostNumbers(const std::vector<int>& host_leaders) {
  std::vector<int> hosts(host_leaders.size());
  int count = 0;
  for (int rank = 0; rank < std::ssize(hosts); ++rank) {
    hosts[rank] = host_leaders[rank] == rank ? count++ : hosts[host_leaders[rank]];
  }
  return hosts;
}

}  // namespace moiety
