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

#include "core/shared_file.h"
#include "runtime/sync/byte_ledger.h"
#include "runtime/sync/manifest.h"

namespace moiety {

inline constexpr int64_t kMaxChunkBytes = 16 << 20;

// `size` bytes of a tensor from `offset`, and `repeats` more such runs, each `stride` after the one before.
struct Extent {
  int64_t tensor = 0;
  int64_t offset = 0;
  int64_t size = 0;
  int64_t repeats = 0;
  int64_t stride = 0;
};

struct Chunk {
  std::vector<Extent> extents;
  uint64_t checksum = 0;
  bool written = false;  // The sender has put the bytes into the shared file itself.
  std::string_view data;
};

// Where tensors lie on one host.
struct HostLayout {
  SharedFileAddress file;
  std::vector<int64_t> offsets;  // One per tensor, or kNotNeeded.

  static auto Fields(auto& self) { return std::tie(self.file, self.offsets); }
};

// Takes tensors in batches: any number of Reserve and Accept calls, then Seal. Any thread may call. The first error
// sticks, and every later call repeats it.
class Inbox {
 public:
  // Makes room for the next tensors, where `needed`.
  StatusOr<HostLayout> Reserve(std::span<const TensorSpec> specs, const std::vector<uint8_t>& needed);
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
    std::string name;
    int64_t bytes = 0;
    int64_t offset = kNotNeeded;
    ByteLedger ledger;
  };

  // These need the lock.
  Status Remember(const Status& status);
  Status Claim(const Extent& extent, int64_t& room, std::vector<Range>& runs);
  Status CheckComplete() const;

  mutable std::mutex mutex_;
  Status failure_;
  std::shared_ptr<SharedFile> file_;
  std::shared_ptr<SharedFile> sealed_;
  std::deque<Entry> entries_;  // Of this batch.
  int64_t first_tensor_ = 0;
  int64_t file_bytes_ = 0;
  int64_t awaited_bytes_ = 0;
  int64_t stretches_ = 0;
  int writers_ = 0;
  std::chrono::steady_clock::time_point last_use_ = std::chrono::steady_clock::now();
};

}  // namespace moiety
