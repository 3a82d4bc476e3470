// Implements Device::Transfer: copies to, from and within the GPU on streams of their own, so that loading or pushing
// weights does not delay the steps.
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

// Any thread may call, once it has made this GPU its current one. Each call has a stream to itself, and returns when
// its copy is done.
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
