// Gathers the ranks' counts into the window, on rank 0's step thread.
#pragma once

#include <cstdint>
#include <vector>

#include "eplb/window.h"
#include "runtime/balance/commands.h"
#include "runtime/engine/executor.h"

namespace moiety {

// `steps` is always the number launched so far.
class LoadReader {
 public:
  LoadReader(Executor& executor, int groups, const Placement& shape, int64_t window_steps);

  // Collects a reading that has arrived, and starts one if it is due or `wanted`. Never waits for a device.
  Status Poll(int64_t steps, bool wanted);
  // Waits until the window has every step.
  Status CatchUp(int64_t steps);

  bool busy() const { return replies_due_ > 0; }
  int64_t steps_read() const { return steps_read_; }
  const LoadWindow& window() const { return window_; }

 private:
  Status Start(int64_t steps, bool wait);
  Status Ask(ReadOrder order);

  Executor& executor_;
  int groups_;
  size_t counts_size_;
  LoadWindow window_;
  int64_t steps_read_ = 0;
  // Of the reading under way.
  int64_t steps_started_ = 0;
  int replies_due_ = 0;
  std::vector<int64_t> counts_;
};

}  // namespace moiety
