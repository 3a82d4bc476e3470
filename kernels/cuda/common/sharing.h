// Helps ranks that share one GPU under MPS to run their kernels side by side. With one rank it does nothing.
#pragma once

#include <algorithm>

#include "kernels/cuda/context.h"

namespace moiety::cuda {

// While it lives, grids are sized for one of `ranks` equal parts of the GPU. A short kernel that is bound by latency
// would otherwise spread over all multiprocessors, and the ranks would run theirs one after another.
class GridShare {
 public:
  GridShare(Context& context, int ranks) : context_(context), before_(context.sharers()) {
    context.Share(std::max(ranks, 1));
  }
  GridShare(const GridShare&) = delete;
  GridShare& operator=(const GridShare&) = delete;
  ~GridShare() { context_.Share(before_); }

 private:
  Context& context_;
  int before_;
};

}  // namespace moiety::cuda
