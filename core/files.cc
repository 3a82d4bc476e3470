#include "core/files.h"

#include <fcntl.h>
#include <unistd.h>

#include <absl/cleanup/cleanup.h>

#include <array>
#include <cerrno>
#include <cstdio>

namespace moiety {

StatusOr<std::string> ReadFile(const std::string& path) {
  const int file = open(path.c_str(), O_RDONLY | O_CLOEXEC);
  if (file < 0) return ErrnoError("cannot open " + path);
  const absl::Cleanup closer = [file] { close(file); };
  std::string contents;
  std::array<char, 1 << 16> block{};
  while (true) {
    const ssize_t got = read(file, block.data(), block.size());
    if (got == 0) return contents;
    if (got < 0 && errno != EINTR) return ErrnoError("cannot read " + path);
    if (got > 0) contents.append(block.data(), got);
  }
}

Status WriteFileAtomically(const std::string& path, std::string_view contents) {
  const std::string temporary = absl::StrCat(path, ".", getpid(), ".tmp");
  const int file = open(temporary.c_str(), O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, 0666);
  if (file < 0) return ErrnoError("cannot write " + path);
  const absl::Cleanup closer = [&] {
    close(file);
    unlink(temporary.c_str());
  };
  while (!contents.empty()) {
    const ssize_t put = write(file, contents.data(), contents.size());
    if (put < 0 && errno != EINTR) return ErrnoError("cannot write " + path);
    if (put > 0) contents.remove_prefix(put);
  }
  if (fsync(file) != 0 || std::rename(temporary.c_str(), path.c_str()) != 0) return ErrnoError("cannot write " + path);
  return OkStatus();
}

}  // namespace moiety
