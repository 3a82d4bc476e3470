// Tracks how far a long job has got, and says when to log that: after two seconds, and then less and less often, down
// to one line a minute. Not thread-safe.
#pragma once

#include <chrono>
#include <cstdint>
#include <optional>

namespace moiety {

class Progress {
 public:
  explicit Progress(int64_t total) : total_(total) {}

  void Advance(int64_t amount) { done_ += amount; }
  int percent() const;

  // If a log line is due now, returns the seconds since the last one (or since the start) and schedules the next.
  std::optional<double> LineDue();

 private:
  int64_t total_;
  int64_t done_ = 0;
  std::chrono::steady_clock::time_point last_line_ = std::chrono::steady_clock::now();
  double pause_seconds_ = 2;
};

}  // namespace moiety
