// Allocates the GPU memory of one MemoryTag, and implements Device::Sleep and Device::Wake for it. Sleeping releases
// the physical memory but keeps the addresses, so that CUDA graphs stay valid.
#pragma once

#include <functional>
#include <memory>
#include <mutex>
#include <vector>

#include "kernels/cuda/transfer.h"
#include "kernels/device.h"

namespace moiety::cuda {

// Any thread may call, once it has made this GPU its current one. The caller must ensure that no queued work uses
// memory that is freed or put to sleep.
class Arena {
 public:
  Arena(int gpu, Transfers& transfers) : gpu_(gpu), transfers_(transfers) {}

  StatusOr<Buffer> Allocate(int64_t bytes);
  // If either fails, no contents are lost and it can be called again.
  Status Sleep(bool keep);
  Status Wake();

 private:
  struct Region;
  using Regions = std::vector<std::shared_ptr<Region>>;
  using PieceWork = std::function<Status(const View& on_device, Buffer& on_host)>;

  StatusOr<std::shared_ptr<Region>> NewRegion(int64_t bytes);
  Regions LiveRegions();
  // Copies the regions' contents to host memory.
  Status Park(const Regions& regions);
  // Calls `work` with each piece of the regions and its host copy, on several threads.
  Status ForParkedPieces(const Regions& regions, const PieceWork& work) const;

  int gpu_;
  Transfers& transfers_;
  std::mutex mutex_;
  std::vector<std::weak_ptr<Region>> regions_;
  // The one-granule region that small allocations are being taken from. It is freed with the last of them.
  std::weak_ptr<Region> shared_;
  int64_t shared_used_ = 0;
};

}  // namespace moiety::cuda
