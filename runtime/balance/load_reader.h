// Collects the ranks' counts of tokens per expert into a sliding window. It runs on rank 0's step thread.
#pragma once

#include <cstdint>
#include <future>
#include <vector>

#include "eplb/window.h"
#include "runtime/engine/executor.h"

namespace moiety {

// The argument `steps` is always the number of steps launched so far.
class LoadReader {
 public:
  LoadReader(Executor& executor, const Placement& shape, int64_t window_steps);

  // Adds a reading that has arrived to the window. Then starts the next if one is due, or if step `wanted_steps` has
  // been launched and the window lacks it. Never waits for a device.
  Status Update(int64_t steps, int64_t wanted_steps);
  // Waits until the window includes every step.
  Status CatchUp(int64_t steps);

  int64_t steps_read() const { return steps_read_; }
  const LoadWindow& window() const { return window_; }

 private:
  Status StartReading(int64_t steps);
  Status FinishReading();

  Executor& executor_;
  size_t counts_size_;
  LoadWindow window_;
  int64_t steps_read_ = 0;
  std::future<CommandResult<std::vector<int32_t>>> reading_;  // Valid while one is under way.
  int64_t reading_steps_ = 0;                                 // The steps that it will bring `steps_read_` to.
};

}  // namespace moiety
