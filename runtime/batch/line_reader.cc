#include "runtime/batch/line_reader.h"

#include <fcntl.h>
#include <poll.h>
#include <sys/stat.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <string_view>
#include <utility>

namespace moiety {
namespace {

using namespace std::string_view_literals;

constexpr size_t kInputBlockBytes = 1 << 16;
constexpr int kPollMilliseconds = 100;

struct Encoding {
  const char* name;
  int unit;
  std::string_view mark;
  std::string_view zeros;  // Where a file that begins with ASCII has NUL bytes.
};

constexpr std::array<Encoding, 4> kWideEncodings = {{{"UTF-32LE", 4, "\xff\xfe\0\0"sv, ".000"},
                                                     {"UTF-32BE", 4, "\0\0\xfe\xff"sv, "000."},
                                                     {"UTF-16LE", 2, "\xff\xfe"sv, ".0.0"},
                                                     {"UTF-16BE", 2, "\xfe\xff"sv, "0.0."}}};

constexpr std::string_view kUtf8Mark = "\xef\xbb\xbf";

}  // namespace

StatusOr<std::unique_ptr<LineReader>> LineReader::Open(const std::string& path) {
  const int file = open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK);
  struct stat facts = {};
  if (file < 0 || fstat(file, &facts) != 0) return ErrnoError("cannot open " + path);
  auto reader = std::make_unique<LineReader>(path, file, S_ISREG(facts.st_mode) ? facts.st_size : 0);
  if (S_ISDIR(facts.st_mode)) return Invalid(path, " is a folder, not a file of JSON lines");
  return reader;
}

LineReader::~LineReader() {
  close(file_);
  if (converter_ != nullptr) iconv_close(converter_);
}

StatusOr<std::optional<Line>> LineReader::Next() {
  Line line;
  while (!interrupted_) {
    if (taken_ == text_.size() && !at_end_) {
      RETURN_IF_ERROR(ReadBlock());
      continue;
    }
    if (std::exchange(after_return_, false) && text_[taken_] == '\n') {
      ++taken_;
      continue;
    }
    const size_t end = std::min(text_.find_first_of("\r\n", taken_), text_.size());
    const bool ended = end < text_.size();
    line.text.append(text_, taken_, end - taken_);
    line.bytes += static_cast<int64_t>(end - taken_ + 1) * unit_;
    after_return_ = ended && text_[end] == '\r';
    taken_ = end + (ended ? 1 : 0);
    if (line.text.size() > kMaxLineBytes) return Invalid(path_, ": line ", lines_ + 1, " is longer than 64 MiB");
    if (!ended && !at_end_) continue;

    line.number = ++lines_;
    // Files that were joined have a mark in the middle.
    if (line.text.starts_with(kUtf8Mark)) line.text.erase(0, kUtf8Mark.size());
    if (line.text.find_first_not_of(" \t") != std::string::npos) return line;
    if (!ended) break;
    line.text.clear();
  }
  return std::nullopt;
}

Status LineReader::ReadBlock() {
  text_.clear();
  taken_ = 0;
  pollfd wanted = {.fd = file_, .events = POLLIN};
  if (poll(&wanted, 1, kPollMilliseconds) <= 0) return OkStatus();
  std::array<char, kInputBlockBytes> block;
  const ssize_t got = read(file_, block.data(), block.size());
  if (got < 0) return errno == EINTR || errno == EAGAIN ? OkStatus() : ErrnoError("cannot read " + path_);
  raw_.append(block.data(), got);
  at_end_ = got == 0;
  if (unit_ == 0 && raw_.size() < 4 && !at_end_) return OkStatus();
  if (unit_ == 0) RETURN_IF_ERROR(DetectEncoding());
  return Decode();
}

Status LineReader::DetectEncoding() {
  if (raw_.starts_with("\x1f\x8b") || raw_.starts_with("\x28\xb5\x2f\xfd") || raw_.starts_with("PK\x03\x04")) {
    return Invalid(path_, " is compressed; unpack it, or pipe it to --input /dev/stdin");
  }
  if (raw_.starts_with("PAR1")) return Invalid(path_, " is a Parquet file; export it as JSON lines");
  std::string zeros = raw_.substr(0, 4);
  for (char& byte : zeros) byte = byte == 0 ? '0' : '.';
  unit_ = 1;
  for (const Encoding& encoding : kWideEncodings) {
    if (!raw_.starts_with(encoding.mark) && zeros != encoding.zeros) continue;
    iconv_t converter = iconv_open("UTF-8", encoding.name);
    if (reinterpret_cast<intptr_t>(converter) == -1) {
      return Invalid(path_, " is ", encoding.name, ", which this system cannot convert; save it as UTF-8");
    }
    converter_ = converter;
    unit_ = encoding.unit;
    break;
  }
  return OkStatus();
}

Status LineReader::Decode() {
  if (converter_ == nullptr) {
    text_.swap(raw_);
    return OkStatus();
  }
  text_.resize(2 * raw_.size());
  char* in = raw_.data();
  char* out = text_.data();
  size_t in_left = raw_.size();
  size_t out_left = text_.size();
  const bool failed = iconv(converter_, &in, &in_left, &out, &out_left) == static_cast<size_t>(-1);
  // EINVAL is a character that the next block completes.
  if (failed && (errno != EINVAL || at_end_)) {
    return Invalid(path_, " is not valid UTF-", 8 * unit_, " after line ", lines_, "; save it as UTF-8");
  }
  text_.resize(text_.size() - out_left);
  raw_.erase(0, raw_.size() - in_left);
  return OkStatus();
}

}  // namespace moiety
