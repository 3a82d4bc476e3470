// A progress bar on standard error, drawn only on a terminal.
#pragma once

#include <chrono>
#include <cstdint>
#include <string>

namespace moiety {

class ProgressBar {
 public:
  // Ranks other than the first pass `shown` = false.
  ProgressBar(std::string label, int64_t total, bool shown = true);
  ProgressBar(const ProgressBar&) = delete;
  ProgressBar& operator=(const ProgressBar&) = delete;
  ~ProgressBar();

  void Advance(int64_t amount);

  bool shown() const { return shown_; }
  int percent() const { return static_cast<int>(100.0 * static_cast<double>(done_) / static_cast<double>(total_)); }

 private:
  void Draw() const;

  std::string label_;
  int64_t total_;
  int64_t done_ = 0;
  bool shown_;
  std::chrono::steady_clock::time_point next_draw_;
};

}  // namespace moiety
