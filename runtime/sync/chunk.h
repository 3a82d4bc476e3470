// A chunk is the unit of an upload: some bytes of a push's tensors. This file copies one into staging memory and
// verifies it, whichever way its bytes come.
#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "core/shared_file.h"
#include "core/view.h"

namespace moiety {

class Device;
class Segment;

inline constexpr int64_t kMaxChunkBytes = 16 << 20;

// `size` bytes of a tensor from `offset`, and `repeats` more such runs, each `stride` after the one before.
struct Extent {
  int64_t tensor = 0;
  int64_t offset = 0;
  int64_t size = 0;
  int64_t repeats = 0;
  int64_t stride = 0;
  int64_t whole_tensors = 0;  // If not 0, the extent is instead this many whole tensors, from `tensor` on.
};

// The sender's GPU memory, mapped by CUDA IPC, from a chunk's first byte to the end of the allocation.
struct Handover {
  Device* device = nullptr;
  void* data = nullptr;
  int64_t bytes = 0;
  int threads = 1;
};

struct Chunk {
  std::vector<Extent> extents;
  uint64_t checksum = 0;
  // The bytes come in one of these ways, which weights.proto describes.
  bool written = false;                    // The sender has written them to the staging file itself.
  std::vector<std::string_view> data;      // In the message, cut into any pieces.
  std::optional<Handover> handover;        // In the sender's GPU memory, with no checksum.
  std::optional<int64_t> transfer_offset;  // In the transfer file.
};

// Searches bytes for NaN and infinity as they arrive, while they are still in the CPU's cache. Thread-safe.
class FiniteScreen {
 public:
  // Every tensor of the batch must have this type.
  explicit FiniteScreen(DType dtype) : dtype_(dtype) {}

  // `run` is where in the batch the bytes belong.
  void Pass(const void* data, Range run);
  // False also if some bytes could not be judged.
  bool finite() const { return finite_; }

 private:
  DType dtype_;
  std::atomic<bool> finite_ = true;
};

// A batch's place in a DeviceInbox.
struct DeviceStaging {
  Device* device = nullptr;
  std::shared_ptr<void> memory;
  std::string handle;
};

// Where a batch of tensors is staged: in a fresh file, in a segment that the StagingPool reuses, or on the device.
struct StagingMemory {
  std::shared_ptr<SharedFile> file;
  std::shared_ptr<Segment> segment;
  std::shared_ptr<WritableMapping> mapping;  // Of either.
  std::shared_ptr<FiniteScreen> screen;      // Optional, with a segment.
  std::optional<DeviceStaging> on_device;
  std::shared_ptr<SharedFile> transfer;  // Senders on this host put chunks here, to be copied from.
};

// `runs` are the chunk's places in `memory`, in the order of its bytes. `tensor` names it in errors.
Status StoreChunk(const Chunk& chunk, const std::vector<Range>& runs, const StagingMemory& memory,
                  const std::string& tensor);

}  // namespace moiety
