#include "core/progress.h"

#include <algorithm>

namespace moiety {

int Progress::percent() const {
  return done_ >= total_ ? 100 : static_cast<int>(100.0 * static_cast<double>(done_) / static_cast<double>(total_));
}

std::optional<double> Progress::LineDue() {
  const auto now = std::chrono::steady_clock::now();
  const double seconds = std::chrono::duration<double>(now - last_line_).count();
  if (seconds < pause_seconds_) return std::nullopt;
  last_line_ = now;
  pause_seconds_ = std::min(2 * pause_seconds_, 60.0);
  return seconds;
}

}  // namespace moiety
