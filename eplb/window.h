// A sliding window that sums the expert loads of the engine's latest steps.
#pragma once

#include <cstdint>
#include <deque>
#include <vector>

#include "eplb/loads.h"

namespace moiety {

// Counts arrive as readings, each of which covers several steps. The window drops its oldest reading only if the others
// still cover `steps`, so it may hold somewhat more than that.
class LoadWindow {
 public:
  LoadWindow(int layers, int experts, int64_t steps);

  // `counts` is [layers, experts], over the `steps` steps since the last reading.
  void Add(std::vector<int64_t> counts, int64_t steps);

  Loads Sum() const;
  int64_t steps() const { return steps_; }
  // How many steps a reading should cover for the window to slide smoothly.
  int64_t steps_per_reading() const { return steps_per_reading_; }

 private:
  struct Reading {
    std::vector<int64_t> counts;
    int64_t steps = 0;
  };

  int layers_;
  int experts_;
  int64_t length_;
  int64_t steps_per_reading_;
  int64_t steps_ = 0;
  std::deque<Reading> readings_;
};

}  // namespace moiety
