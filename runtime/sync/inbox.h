// Where the bytes of one push arrive on one host.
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
  bool finite = false;           // Every value is known to be.

  static auto Fields(auto& self) { return std::tie(self.file, self.offsets, self.segment, self.finite); }
};

// Takes tensors in batches: any number of Reserve and Accept calls, then Seal. Any thread may call. The first error
// sticks, and every later call repeats it.
class Inbox {
 public:
  // What a batch of these tensors takes.
  static int64_t RoomFor(std::span<const TensorSpec> specs);

  // Makes room for the next tensors, where `needed`. With a `segment` of their size, they are the whole batch.
  StatusOr<HostLayout> Reserve(std::span<const TensorSpec> specs, const std::vector<uint8_t>& needed,
                               std::shared_ptr<Segment> segment = nullptr);
  Status Accept(const Chunk& chunk);
  // Ends the batch, refusing a gap. The file stays open until the next Release.
  StatusOr<HostLayout> Seal();
  void Release();

  // Returns the error that sticks.
  Status Fail(const Status& cause);
  // The seconds since anything came, or the error.
  StatusOr<double> IdleSeconds() const;
  // Reserved, and yet to take memory.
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
  std::vector<Entry> entries_;     // Of this batch.
  std::deque<std::string> names_;  // Those of each Reserve, one after the other.
  int64_t first_tensor_ = 0;
  int64_t file_bytes_ = 0;
  int64_t awaited_bytes_ = 0;
  int64_t stretches_ = 0;
  int writers_ = 0;
  std::chrono::steady_clock::time_point last_use_ = std::chrono::steady_clock::now();
};

}  // namespace moiety
