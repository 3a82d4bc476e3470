// The lines of a text file as people save it, a block at a time.
#pragma once

#include <iconv.h>

#include <atomic>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>

#include "core/status.h"

namespace moiety {

inline constexpr size_t kMaxLineBytes = size_t{64} << 20;

struct Line {
  int64_t number = 0;  // From 1, blank lines included.
  std::string text;    // UTF-8, without its ending.
  int64_t bytes = 0;   // Of the file since the previous line, or nearly.
};

// Takes UTF-8, UTF-16 and UTF-32, with or without a byte order mark, and LF, CRLF or CR. Skips blank lines.
class LineReader {
 public:
  // A pipe will do.
  static StatusOr<std::unique_ptr<LineReader>> Open(const std::string& path);
  LineReader(std::string path, int file, int64_t size) : path_(std::move(path)), file_(file), size_(size) {}
  LineReader(const LineReader&) = delete;
  LineReader& operator=(const LineReader&) = delete;
  ~LineReader();

  // Empty at the end, or once interrupted.
  StatusOr<std::optional<Line>> Next();
  // Any thread.
  void Interrupt() { interrupted_ = true; }
  // Zero for a pipe.
  int64_t size() const { return size_; }

 private:
  Status ReadBlock();
  Status DetectEncoding();
  Status Decode();

  std::string path_;
  int file_;
  int64_t size_;
  std::atomic<bool> interrupted_ = false;
  bool at_end_ = false;
  int unit_ = 0;  // Bytes of a code unit, once known.
  iconv_t converter_ = nullptr;
  std::string raw_;  // Not yet decoded.
  std::string text_;
  size_t taken_ = 0;  // Of `text_`.
  bool after_return_ = false;
  int64_t lines_ = 0;
};

}  // namespace moiety
