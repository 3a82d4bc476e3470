// Staging memory that outlives its adapter. Fresh pages cost ten times the copy into them, and a trainer pushes the
// same size at every step.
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
  // Another rank's, to read.
  static StatusOr<std::shared_ptr<Segment>> Open(const SharedFileAddress& address);

  const SharedFileAddress& address() const { return address_; }
  const std::byte* data() const { return data_.get(); }
  // Null for another rank's.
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

// One rank's segments. Of those that nobody else holds it keeps the last two warm ones, for ten minutes. Any thread.
// A host's leader may reuse one at once: the other ranks let go of an adapter at the same command, before they answer
// the one that lets new bytes in.
class StagingPool {
 public:
  StagingPool();

  // A warm segment of just this size that nobody holds, or null.
  std::shared_ptr<Segment> TakeSpare(int64_t bytes);
  // Null if the size is too small to gain, or too many are alive, since each holds a descriptor.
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
