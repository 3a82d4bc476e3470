#include "core/progress.h"

#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>

namespace moiety {
namespace {

// mpirun gives a rank a pipe for standard error, so there its own decides. It is our parent on the first host.
bool OnTerminal() {
  if (isatty(STDERR_FILENO) != 0) return true;
  if (std::getenv("OMPI_COMM_WORLD_RANK") == nullptr) return false;
  std::string target(64, '\0');
  const std::string link = "/proc/" + std::to_string(getppid()) + "/fd/2";
  return readlink(link.c_str(), target.data(), target.size()) > 0 &&
         (target.starts_with("/dev/pts/") || target.starts_with("/dev/tty"));
}

}  // namespace

ProgressBar::ProgressBar(std::string label, int64_t total, bool shown)
    : label_(std::move(label)), total_(std::max<int64_t>(total, 1)), shown_(shown && OnTerminal()) {}

ProgressBar::~ProgressBar() {
  if (!shown_) return;
  Draw();
  std::fputc('\n', stderr);
}

void ProgressBar::Advance(int64_t amount) {
  done_ = std::min(done_ + amount, total_);
  if (const auto now = std::chrono::steady_clock::now(); shown_ && now >= next_draw_) {
    next_draw_ = now + std::chrono::milliseconds(100);
    Draw();
  }
}

void ProgressBar::Draw() const {
  constexpr int kWidth = 30;
  const double share = static_cast<double>(done_) / static_cast<double>(total_);
  const std::string filled(static_cast<size_t>(share * kWidth), '#');
  std::fprintf(stderr, "\r%s [%-*s] %3d%%", label_.c_str(), kWidth, filled.c_str(), static_cast<int>(share * 100));
}

}  // namespace moiety
