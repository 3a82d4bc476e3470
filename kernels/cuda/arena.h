// The allocations of one tag, which sleep and wake together.
#pragma once

#include <functional>
#include <memory>
#include <mutex>
#include <vector>

#include "kernels/cuda/transfer.h"
#include "kernels/device.h"

namespace moiety::cuda {

// Any thread whose current GPU is ours may call. Callers see to it that no queued work uses what is freed or sleeps.
class Arena {
 public:
  Arena(int gpu, Transfers& transfers) : gpu_(gpu), transfers_(transfers) {}

  StatusOr<Buffer> Allocate(int64_t bytes);
  // After a failure either can be called again, and nothing is lost.
  Status Sleep(bool keep);
  Status Wake();

 private:
  struct Region;
  using Regions = std::vector<std::shared_ptr<Region>>;
  using PieceWork = std::function<Status(const View& on_device, Buffer& on_host)>;

  StatusOr<std::shared_ptr<Region>> NewRegion(int64_t bytes);
  Regions LiveRegions();
  Status Park(const Regions& regions);
  // On several threads.
  Status ForParkedPieces(const Regions& regions, const PieceWork& work) const;

  int gpu_;
  Transfers& transfers_;
  std::mutex mutex_;
  std::vector<std::weak_ptr<Region>> regions_;
  std::weak_ptr<Region> shared_;  // Small allocations fill one granule, which goes when the last of them does.
  int64_t shared_used_ = 0;
};

}  // namespace moiety::cuda
