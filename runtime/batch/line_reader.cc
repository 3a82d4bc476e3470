#include "runtime/batch/line_reader.h"

#include <fcntl.h>
#include <poll.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <string_view>

#include "core/utf8.h"

namespace moiety {
namespace {

constexpr size_t kInputBlockBytes = 1 << 16;
constexpr int kPollMilliseconds = 100;

}  // namespace

StatusOr<std::unique_ptr<LineReader>> LineReader::Open(const std::string& path) {
  const int file = open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK);
  struct stat facts = {};
  if (file < 0 || fstat(file, &facts) != 0) return ErrnoError("cannot open " + path);
  auto reader = std::make_unique<LineReader>(path, file, S_ISREG(facts.st_mode) ? facts.st_size : 0);
  if (S_ISDIR(facts.st_mode)) return Invalid(path, " is a folder, not a file of JSON lines");
  return reader;
}

LineReader::~LineReader() { close(file_); }

StatusOr<std::optional<Line>> LineReader::Next() {
  Line line;
  while (!interrupted_) {
    if (taken_ == block_.size() && !at_end_) {
      RETURN_IF_ERROR(ReadBlock());
      continue;
    }
    if (std::exchange(after_cr_, false) && block_[taken_] == '\n') {
      ++taken_;
      continue;
    }
    const size_t end = std::min(block_.find_first_of("\r\n", taken_), block_.size());
    const bool ended = end < block_.size();
    line.text.append(block_, taken_, end - taken_);
    line.bytes += static_cast<int64_t>(end - taken_ + 1);
    after_cr_ = ended && block_[end] == '\r';
    taken_ = end + (ended ? 1 : 0);
    if (line.text.size() > kMaxLineBytes) return Invalid(path_, ": line ", lines_ + 1, " is longer than 64 MiB");
    if (!ended && !at_end_) continue;

    line.number = ++lines_;
    // Any line may start with a byte order mark, because files that were concatenated keep theirs.
    const StatusOr<std::string_view> text = Utf8Text(line.text);
    if (!text.ok()) {
      return Invalid(path_, ", line ", line.number, ": ", text.status().message(),
                     "; if it is compressed or a table such as Parquet, unpack or export it as JSON lines");
    }
    line.text.erase(0, line.text.size() - text->size());
    if (line.text.find_first_not_of(" \t") != std::string::npos) return line;
    if (!ended) break;
    line.text.clear();
  }
  return std::nullopt;
}

Status LineReader::ReadBlock() {
  block_.clear();
  taken_ = 0;
  pollfd wanted = {.fd = file_, .events = POLLIN};
  if (poll(&wanted, 1, kPollMilliseconds) <= 0) return OkStatus();
  block_.resize(kInputBlockBytes);
  const ssize_t got = read(file_, block_.data(), block_.size());
  if (got < 0 && errno != EINTR && errno != EAGAIN) return ErrnoError("cannot read " + path_);
  block_.resize(std::max<ssize_t>(got, 0));
  at_end_ = got == 0;
  return OkStatus();
}

}  // namespace moiety
