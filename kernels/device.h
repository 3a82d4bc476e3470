// The Device interface: memory, copies, events and graphs on one GPU, or on the host for the CPU back end.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <span>
#include <string>

#include "core/status.h"
#include "core/view.h"

namespace moiety {

// What an allocation holds. Device::Sleep can release kWeights, which includes the adapter slots, and kKvCache.
// Buffers that hold nothing between steps count as kKvCache, and the kernels' scratch memory sleeps with it.
enum class MemoryTag { kWeights, kKvCache, kScratch };

// Owns an allocation. It must not outlive its device.
using Buffer = std::shared_ptr<void>;

struct MemoryInfo {
  int64_t free_bytes = 0;
  int64_t total_bytes = 0;
  int64_t allocated_bytes = 0;  // Through this Device, asleep or not, and for the scratch memory of GPU kernels.
  int64_t extension_bytes = 0;  // The part of that which 12-bit matrices take for their outliers; see twelve_bits.h.
};

// Device memory that another process owns, mapped through CUDA IPC. Only Device::Transfer may read it.
struct ForeignMemory {
  Buffer mapping;
  int64_t bytes = 0;
};

struct PlannedCopy {
  View from;  // Absent if the values are not known yet.
  View to;
};

// A point in a device's queue.
class Event {
 public:
  virtual ~Event() = default;
  virtual void Record() = 0;
  // Whether the work before the last Record is done; an error if the device has failed. Never blocks.
  virtual StatusOr<bool> Done() = 0;
  // Both events must be done.
  virtual double SecondsSince(const Event& earlier) const = 0;
};

// Recorded work that replays with the same addresses and shapes.
class Graph {
 public:
  virtual ~Graph() = default;
  virtual void Launch() = 0;
};

// A device has one in-order queue of work. One thread makes all calls, except those marked "any thread". On the CPU
// each call has finished when it returns. Once queued work has failed, Synchronize and Event::Done keep returning its
// error.
class Device {
 public:
  virtual ~Device() = default;

  virtual bool is_gpu() const = 0;
  virtual std::string name() const = 0;
  // The GPU's UUID, which is the same in every process whatever CUDA_VISIBLE_DEVICES says. Empty on the CPU.
  virtual std::string id() const { return ""; }
  // The queue's cudaStream_t, for collectives. Null on the CPU.
  virtual void* stream() const = 0;
  // Whether this is a GPU that runs the portable tier of kernels, and not Hopper's.
  virtual bool runs_portable_kernels() const { return false; }
  virtual MemoryInfo Memory() const = 0;

  // Zeroed and aligned to 256 bytes. The address never changes. Any thread may allocate and free.
  virtual StatusOr<Buffer> Allocate(int64_t bytes, MemoryTag tag) = 0;
  // Weight memory for a dense BF16 matrix, which a GPU stores exactly in about 12 bits a value. FitsTwelveBits must
  // hold. Only these may be given a view of it:
  // - Transfer. A write must be of one run of values, and may fail for lack of room.
  // - Copy, to one run of values from dense device memory, after MakeRoom. No Transfer may write until it is done.
  // - Backend::FillRandom, and the weights of Backend::Linear and Backend::Experts.
  virtual StatusOr<Buffer> AllocateTwelveBits(int64_t rows, int64_t cols) {
    return Allocate(rows * cols * SizeOf(DType::kBF16), MemoryTag::kWeights);
  }
  // Reserves the extensions (see twelve_bits.h) that these copies into 12-bit matrices will need, so that they cannot
  // fail. `promised` is the bytes reserved for earlier copies that have not run yet. Returns the new total. Any thread.
  virtual StatusOr<int64_t> MakeRoom(std::span<const PlannedCopy> /*copies*/, int64_t promised) { return promised; }
  // Host memory that queued copies use without waiting (pinned, on a GPU). Any thread.
  virtual StatusOr<Buffer> AllocateHost(int64_t bytes) = 0;
  // Maps the allocation that a CUDA IPC handle stands for. A malformed handle gives an error. Any thread.
  virtual StatusOr<ForeignMemory> OpenForeign(const std::string& handle) = 0;

  // Sleep releases the memory of every allocation with `tag`, after copying its contents to the host if `keep`. Wake
  // maps memory at the same addresses again, with those contents or with zeros. Both first wait for the queue to
  // finish.
  virtual Status Sleep(MemoryTag tag, bool keep) = 0;
  virtual Status Wake(MemoryTag tag) = 0;

  // Queued. The views have one shape and type; each is device memory or comes from AllocateHost.
  virtual void Copy(View from, View to) = 0;
  virtual void Zero(View view) = 0;

  // Copies outside the queue, neither waiting for queued work nor delaying it, and returns when the copy is done.
  // Either side may be ordinary host memory. Any thread.
  virtual Status Transfer(View from, View to) = 0;

  virtual std::unique_ptr<Event> NewEvent() = 0;
  virtual Status Synchronize() = 0;

  // Records what `work` queues, without running it. The same work must have run once before.
  virtual StatusOr<std::unique_ptr<Graph>> Capture(const std::function<void()>& work) = 0;
};

}  // namespace moiety
