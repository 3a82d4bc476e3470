// What a sender delivers at a time, and copying it into staging memory.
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
  int64_t whole_tensors = 0;  // If not 0, it is all of so many tensors instead.
};

// The sender's device memory, from a chunk's first byte to the end of the allocation.
struct Handover {
  Device* device = nullptr;
  void* data = nullptr;
  int64_t bytes = 0;
  int threads = 1;
};

struct Chunk {
  std::vector<Extent> extents;
  uint64_t checksum = 0;
  bool written = false;                // The sender has put the bytes into the shared file itself.
  std::vector<std::string_view> data;  // In any pieces.
  std::optional<Handover> handover;    // In place of `data` and `checksum`.
};

// Searches bytes for NaN and infinity as they arrive, while a core's cache has them. Any thread.
class FiniteScreen {
 public:
  // The type of every tensor.
  explicit FiniteScreen(DType dtype) : dtype_(dtype) {}

  // `run` is where in the batch the bytes belong.
  void Pass(const void* data, Range run);
  // False also if some bytes could not be judged.
  bool finite() const { return finite_; }

 private:
  DType dtype_;
  std::atomic<bool> finite_ = true;
};

// Where a batch is staged: a file or a segment.
struct StagingMemory {
  std::shared_ptr<SharedFile> file;
  std::shared_ptr<Segment> segment;
  std::shared_ptr<WritableMapping> mapping;  // Of either.
  std::shared_ptr<FiniteScreen> screen;      // Optional, with a segment.
};

// `runs` are the chunk's places in `memory`, in the order of its bytes. `tensor` names it in errors.
Status StoreChunk(const Chunk& chunk, const std::vector<Range>& runs, const StagingMemory& memory,
                  const std::string& tensor);

}  // namespace moiety
