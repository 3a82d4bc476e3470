// Copies that run beside the queue.
#pragma once

#include <cuda_runtime_api.h>

#include <memory>
#include <mutex>
#include <vector>

#include "core/status.h"
#include "core/view.h"

namespace moiety::cuda {

// Queues a copy between views of one shape, each in device or pinned memory.
cudaError_t CopyAsync(const View& from, const View& to, cudaStream_t stream);

// Any thread whose current GPU is ours may call. Calls return when done, and each has a stream to itself.
class Transfers {
 public:
  Transfers();
  ~Transfers();

  // Either side may be ordinary host memory.
  Status Copy(const View& from, const View& to);
  Status Zero(void* data, int64_t bytes);

 private:
  class Lane;

  template <typename Work>
  Status OnLane(const Work& work);

  std::mutex mutex_;
  std::vector<std::unique_ptr<Lane>> idle_;
};

}  // namespace moiety::cuda
