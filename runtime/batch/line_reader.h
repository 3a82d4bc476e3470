// Reads a UTF-8 text file or pipe line by line, holding only one block of it in memory.
#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <utility>

#include "core/status.h"

namespace moiety {

inline constexpr size_t kMaxLineBytes = size_t{64} << 20;

struct Line {
  int64_t number = 0;  // From 1, blank lines included.
  std::string text;    // Without its ending or a byte order mark.
  int64_t bytes = 0;   // About how much of the file was read for it, to show progress.
};

// Lines may end in LF, CRLF or CR, and blank ones are skipped. Bytes that are not UTF-8 text are an error.
class LineReader {
 public:
  static StatusOr<std::unique_ptr<LineReader>> Open(const std::string& path);
  LineReader(std::string path, int file, int64_t size) : path_(std::move(path)), file_(file), size_(size) {}
  LineReader(const LineReader&) = delete;
  LineReader& operator=(const LineReader&) = delete;
  ~LineReader();

  // The next line, or nothing at the end of the file or after Interrupt.
  StatusOr<std::optional<Line>> Next();
  // Makes Next return soon, even if it is waiting on a pipe. Any thread may call it.
  void Interrupt() { interrupted_ = true; }
  // The file's size in bytes, or 0 for a pipe.
  int64_t size() const { return size_; }

 private:
  // Replaces `block_`. It is left empty if a pipe has nothing to give for a moment.
  Status ReadBlock();

  std::string path_;
  int file_;
  int64_t size_;
  std::atomic<bool> interrupted_ = false;
  bool at_end_ = false;
  std::string block_;
  size_t taken_ = 0;       // How much of `block_` has gone into lines.
  bool after_cr_ = false;  // The last line ended in CR, so an LF that comes next belongs to that ending.
  int64_t lines_ = 0;
};

}  // namespace moiety
