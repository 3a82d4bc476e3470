// Device addresses that stay put while the memory behind them comes and goes.
#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include "core/status.h"

namespace moiety::cuda {

// OK, or "`what`: <CUDA's message>" for a cudaError_t.
Status CudaStatus(int error, const char* what);

// Reserved addresses, of which a prefix has memory. The GPU must be the calling thread's current one.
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

  // Maps memory, holding anything, until the prefix has `bytes`.
  Status Grow(int64_t bytes);
  // No queued work may still use the memory.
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
