// A range of device addresses that stays fixed while physical memory is mapped to it and released. This lets scratch
// memory grow, and weights sleep, without invalidating the pointers in CUDA graphs.
#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include "core/status.h"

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
  // Releases all the memory and keeps the addresses. No queued work may still use it.
  void Unmap();

 private:
  VirtualMemory(int gpu, char* data, int64_t reserved) : gpu_(gpu), data_(data), reserved_(reserved) {}

  int gpu_;
  char* data_;
  int64_t reserved_;
  int64_t mapped_ = 0;
  std::vector<int64_t> pieces_;  // The size of each mapping, in order.
};

}  // namespace moiety::cuda
