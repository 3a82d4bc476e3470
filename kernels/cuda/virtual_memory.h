// A range of device addresses that stays fixed while physical memory is mapped to it and released. This lets scratch
// memory grow, and weights sleep, without invalidating the pointers in CUDA graphs.
#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <vector>

#include "core/status.h"
#include "core/view.h"

namespace moiety::cuda {

// OK, or "`what`: <CUDA's message>" for a cudaError_t.
Status CudaStatus(int error, const char* what);

// The first mapped() of the reserved() bytes have memory. The GPU must be the calling thread's current one.
class VirtualMemory {
 public:
  static constexpr int64_t kGranule = int64_t{2} << 20;

  // Sizes are rounded up to whole granules.
  static StatusOr<std::unique_ptr<VirtualMemory>> Reserve(int gpu, int64_t bytes);
  VirtualMemory(const VirtualMemory&) = delete;
  VirtualMemory& operator=(const VirtualMemory&) = delete;
  ~VirtualMemory();

  char* data() const { return data_; }
  int64_t reserved() const { return reserved_; }
  int64_t mapped() const { return mapped_; }

  // Maps uninitialised memory until at least the first `bytes` have some.
  Status Grow(int64_t bytes);
  // For memory that processes share, in place of Grow. `piece` is whole granules that have no memory yet. The first
  // maps uninitialised memory there, and returns a file descriptor for it, which the caller must close. The second maps
  // the memory of such a descriptor, which may be on another GPU.
  StatusOr<int> MapForSharing(Range piece);
  Status MapShared(Range piece, int descriptor);
  // Releases all the memory and keeps the addresses. No queued work may still use it.
  void Unmap();

 private:
  VirtualMemory(int gpu, char* data, int64_t reserved) : gpu_(gpu), data_(data), reserved_(reserved) {}

  // Takes over `handle`, the driver's name for some physical memory.
  Status Map(Range piece, uint64_t handle);

  int gpu_;
  char* data_;
  int64_t reserved_;
  std::atomic<int64_t> mapped_ = 0;  // Any thread may read it.
  std::vector<Range> pieces_;        // Those that are mapped.
};

}  // namespace moiety::cuda
