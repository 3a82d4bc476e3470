// Keeps the host memory of a replaced adapter for the next push. Faulting in fresh pages costs far more than copying
// into them, and a trainer pushes an adapter of the same size at every step.
#pragma once

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <cstddef>
#include <memory>
#include <mutex>
#include <thread>
#include <vector>

#include "core/shared_file.h"

namespace moiety {

// A shared file that stays mapped. Only the process that made it can write to it.
class Segment {
 public:
  static StatusOr<std::shared_ptr<Segment>> Create(int64_t bytes);
  // Maps another rank's segment for reading.
  static StatusOr<std::shared_ptr<Segment>> Open(const SharedFileAddress& address);

  const SharedFileAddress& address() const { return address_; }
  const std::byte* data() const { return data_.get(); }
  // Null if another rank made the segment.
  const std::shared_ptr<WritableMapping>& mapping() const { return mapping_; }

  // Whether it has held an adapter, so that all its pages exist.
  bool warm() const { return warm_; }
  void SetWarm() { warm_ = true; }

 private:
  std::unique_ptr<SharedFile> file_;
  SharedFileAddress address_;
  std::shared_ptr<WritableMapping> mapping_;
  std::shared_ptr<const std::byte> data_;
  std::atomic<bool> warm_ = false;
};

// One rank's segments. A segment that nobody else holds is a spare; the pool keeps the last two warm spares for ten
// minutes. Thread-safe. A host's first rank may reuse a spare at once, because the other ranks release an adapter at
// the same command, and do so before they answer the command that lets new bytes in.
class StagingPool {
 public:
  StagingPool();

  // A warm segment of just this size that nobody holds, or null.
  std::shared_ptr<Segment> TakeSpare(int64_t bytes);
  // Null if the size is too small for reuse to pay, or if too many segments exist, since each holds a descriptor.
  StatusOr<std::shared_ptr<Segment>> Create(int64_t bytes);
  StatusOr<std::shared_ptr<Segment>> Open(const SharedFileAddress& address);

 private:
  struct Held {
    std::shared_ptr<Segment> segment;
    std::chrono::steady_clock::time_point last_used = std::chrono::steady_clock::now();

    bool spare() const { return segment.use_count() == 1; }
  };

  void Sweep(const std::stop_token& stop);

  std::mutex mutex_;
  std::condition_variable_any added_;
  std::vector<Held> held_;
  std::jthread sweeper_;
};

}  // namespace moiety
