// The inbox receives one push on one host: it gives each tensor a place in staging memory, and makes sure that every
// byte arrives exactly once.
#pragma once

#include <chrono>
#include <cstdint>
#include <deque>
#include <memory>
#include <mutex>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "runtime/sync/byte_ledger.h"
#include "runtime/sync/chunk.h"
#include "runtime/sync/manifest.h"

namespace moiety {

// Where tensors lie on one host.
struct HostLayout {
  SharedFileAddress file;
  std::vector<int64_t> offsets;  // One per tensor, or kNotNeeded.
  bool segment = false;          // The file is a Segment's.
  bool finite = false;           // No value is NaN or infinite, so the ranks need not search again.
  SharedFileAddress transfer;    // The file through which senders on this host pass chunks.
  std::string device_handle;     // If not empty, the tensors lie in this DeviceInbox and not in `file`.
};

// Takes tensors in batches: any number of Reserve and Accept calls, then Seal. Thread-safe. After the first error,
// every call returns that error.
class Inbox {
 public:
  // The bytes of staging memory that a batch of these tensors takes; if `needed` is given, of those that it marks.
  static int64_t RoomFor(std::span<const TensorSpec> specs, std::span<const uint8_t> needed = {});

  // Makes room for the next tensors, where `needed`. With a `segment` of their size, or room for them `on_device`, they
  // are the whole batch.
  StatusOr<HostLayout> Reserve(std::span<const TensorSpec> specs, const std::vector<uint8_t>& needed,
                               std::shared_ptr<Segment> segment = nullptr, std::optional<DeviceStaging> on_device = {});
  Status Accept(const Chunk& chunk);
  // Ends the batch, refusing a gap. The file stays open until the next Seal or Release.
  StatusOr<HostLayout> Seal();
  void Release();

  // Records `cause` unless there is an earlier error, and returns the first.
  Status Fail(const Status& cause);
  // As Fail, and lets go of any device memory.
  void End(const Status& cause);
  // The seconds since the last Reserve or chunk, or the inbox's error.
  StatusOr<double> IdleSeconds() const;
  // Bytes that are reserved but have not arrived, and so take no memory yet.
  int64_t awaited_bytes() const;

 private:
  struct Entry {
    std::string_view name;  // In `names_`.
    int64_t bytes = 0;
    int64_t offset = kNotNeeded;
    ByteLedger ledger;
  };

  // These need the lock.
  Status Remember(const Status& status);
  HostLayout EmptyLayout() const;
  Status Claim(const Chunk& chunk, std::vector<Range>& runs);
  Status ClaimExtent(const Chunk& chunk, Extent extent, int64_t& room, std::vector<Range>& runs);
  Status CheckComplete() const;

  mutable std::mutex mutex_;
  Status failure_;
  StagingMemory memory_;
  std::shared_ptr<SharedFile> sealed_;
  std::shared_ptr<SharedFile> transfer_;  // Lasts for all batches.
  std::vector<Entry> entries_;            // Of this batch.
  std::deque<std::string> names_;         // For each call of Reserve, its tensors' names in one string.
  int64_t first_tensor_ = 0;
  int64_t file_bytes_ = 0;
  int64_t awaited_bytes_ = 0;
  int64_t stretches_ = 0;
  int writers_ = 0;
  std::chrono::steady_clock::time_point last_use_ = std::chrono::steady_clock::now();
};

}  // namespace moiety
