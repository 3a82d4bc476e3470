// Places several matrices in one device or host allocation: plan each one, then allocate them all at once.
#pragma once

#include <vector>

#include "kernels/device.h"

namespace moiety {

class Arena {
 public:
  static constexpr int64_t kAlignment = 256;

  // Gives `view` its shape now and its memory at Allocate. The View object must stay at its address until then.
  void Plan(View& view, DType dtype, int64_t rows, int64_t cols) {
    view = View::Dense(nullptr, dtype, rows, cols);
    views_.push_back(&view);
    bytes_ += RoundUp(view.bytes(), kAlignment);
  }

  int64_t bytes() const { return bytes_; }

  Status Allocate(Device& device, MemoryTag tag) { return Place(device.Allocate(bytes_ + kAlignment, tag)); }
  Status AllocateHost(Device& device) { return Place(device.AllocateHost(bytes_ + kAlignment)); }
  // Uses bytes() of aligned memory that someone else owns.
  void PlaceAt(char* next) {
    for (View* view : views_) {
      view->data = next;
      next += RoundUp(view->bytes(), kAlignment);
    }
    views_.clear();
  }

 private:
  Status Place(StatusOr<Buffer> memory) {
    ASSIGN_OR_RETURN(memory_, std::move(memory));
    PlaceAt(static_cast<char*>(memory_.get()));
    return OkStatus();
  }

  std::vector<View*> views_;
  int64_t bytes_ = 0;
  Buffer memory_;
};

}  // namespace moiety
