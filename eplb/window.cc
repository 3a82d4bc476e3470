#include "eplb/window.h"

#include <algorithm>
#include <utility>

#include "core/view.h"

namespace moiety {
namespace {

constexpr int64_t kReadingsInWindow = 16;

}  // namespace

LoadWindow::LoadWindow(int layers, int experts, int64_t steps)
    : layers_(layers), experts_(experts), length_(steps), steps_per_reading_(CeilDiv(steps, kReadingsInWindow)) {}

void LoadWindow::Add(std::vector<int64_t> counts, int64_t steps) {
  MOIETY_CHECK(std::ssize(counts) == int64_t{layers_} * experts_, "a reading has ", counts.size(), " counts");
  steps_ += steps;
  // Short readings are merged, so that memory does not grow with how often they are taken.
  if (!readings_.empty() && readings_.back().steps < steps_per_reading_) {
    for (size_t i = 0; i < counts.size(); ++i) readings_.back().counts[i] += counts[i];
    readings_.back().steps += steps;
  } else {
    readings_.push_back({std::move(counts), steps});
  }
  while (steps_ - readings_.front().steps >= length_) {
    steps_ -= readings_.front().steps;
    readings_.pop_front();
  }
}

Loads LoadWindow::Sum() const {
  Loads loads(layers_, std::vector<double>(experts_));
  for (const Reading& reading : readings_) {
    const int64_t* count = reading.counts.data();
    for (std::vector<double>& layer : loads) {
      for (double& load : layer) load += *count++;
    }
  }
  return loads;
}

}  // namespace moiety
