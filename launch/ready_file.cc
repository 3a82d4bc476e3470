#include "launch/ready_file.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <absl/strings/ascii.h>

#include <algorithm>
#include <cerrno>
#include <chrono>
#include <cstring>
#include <thread>

#include "core/files.h"
#include "core/log.h"

namespace moiety {
namespace {

constexpr int kLongestLine = 300;
// An engine that has just been told to stop holds its lock for a moment longer.
constexpr auto kLockPatience = std::chrono::seconds(2);
constexpr auto kLockPause = std::chrono::milliseconds(50);

bool IsAddress(absl::string_view line) {
  const size_t colon = line.rfind(':');
  return colon != absl::string_view::npos && std::ranges::all_of(line, absl::ascii_isgraph) &&
         std::ranges::all_of(line.substr(colon + 1), absl::ascii_isdigit);
}

bool IsInstanceId(absl::string_view line) { return std::ranges::all_of(line, absl::ascii_isxdigit); }

// Whether nothing of the user's would be lost at `path`: it is missing, is empty, or holds a line that an engine wrote.
bool MayReplace(const std::string& path, bool (*is_engine_line)(absl::string_view)) {
  struct stat facts = {};
  if (stat(path.c_str(), &facts) != 0) return true;
  if (!S_ISREG(facts.st_mode) || facts.st_size > kLongestLine) return false;
  const StatusOr<std::string> text = ReadFile(path);
  if (!text.ok()) return absl::IsNotFound(text.status());
  return text->empty() || is_engine_line(absl::StripAsciiWhitespace(*text));
}

bool IsOpenAs(int file, const std::string& path) {
  struct stat opened = {};
  struct stat named = {};
  return fstat(file, &opened) == 0 && stat(path.c_str(), &named) == 0 && opened.st_dev == named.st_dev &&
         opened.st_ino == named.st_ino;
}

}  // namespace

StatusOr<std::unique_ptr<ReadyFile>> ReadyFile::Claim(const std::string& path, const std::string& instance_id) {
  auto ready = std::make_unique<ReadyFile>(path, instance_id);
  if (!MayReplace(path, IsAddress)) return Invalid("--ready-file ", path, " exists and is not a ready file");
  if (!MayReplace(ready->instance_path_, IsInstanceId)) {
    return Invalid("--ready-file needs ", ready->instance_path_, " too, which exists and is not part of a ready file");
  }
  RETURN_IF_ERROR(ready->Lock());
  if (ready->locked_) {
    if (unlink(path.c_str()) != 0 && errno != ENOENT) return ErrnoError("cannot write " + path);
    RETURN_IF_ERROR(ready->WriteInstance());
  }
  return ready;
}

ReadyFile::ReadyFile(std::string path, const std::string& instance_id)
    : path_(std::move(path)), instance_path_(path_ + ".instance"), instance_line_(instance_id + "\n") {}

ReadyFile::~ReadyFile() {
  if (instance_file_ < 0) return;
  if (ReadFile(instance_path_).value_or("") == instance_line_) {
    unlink(path_.c_str());
    unlink(instance_path_.c_str());
  }
  close(instance_file_);
}

Status ReadyFile::Announce(const std::string& address) {
  if (!IsOpenAs(instance_file_, instance_path_)) {  // A script cleared the folder while the model loaded.
    RETURN_IF_ERROR(Lock());
  }
  RETURN_IF_ERROR(WriteInstance());
  return WriteFileAtomically(path_, address + "\n");
}

Status ReadyFile::Lock() {
  const auto deadline = std::chrono::steady_clock::now() + kLockPatience;
  do {
    if (instance_file_ >= 0) close(instance_file_);
    instance_file_ = open(instance_path_.c_str(), O_RDWR | O_CREAT | O_NOFOLLOW | O_CLOEXEC, 0666);
    if (instance_file_ < 0) return ErrnoError("cannot write " + instance_path_);
    locked_ = flock(instance_file_, LOCK_EX | LOCK_NB) == 0;
    if (!locked_ && errno != EWOULDBLOCK) {
      LogWarning("cannot lock ", instance_path_, " (", std::strerror(errno), "), so ", path_,
                 " is left alone until this engine is ready, and then replaced even if another engine is using it");
      return OkStatus();
    }
    // The last holder removes the file before it lets go, so the lock may be on a file that no longer has the name.
    if (locked_ && IsOpenAs(instance_file_, instance_path_)) return OkStatus();
    std::this_thread::sleep_for(kLockPause);
  } while (std::chrono::steady_clock::now() < deadline);
  return absl::FailedPreconditionError(
      absl::StrCat("--ready-file ", path_, " belongs to an engine that is running; stop it, or choose another file"));
}

// In place, because the lock is on this very file. fsync makes it visible to the other hosts of a shared file system.
Status ReadyFile::WriteInstance() const {
  const ssize_t size = std::ssize(instance_line_);
  const bool written = pwrite(instance_file_, instance_line_.data(), size, 0) == size &&
                       ftruncate(instance_file_, size) == 0 && fsync(instance_file_) == 0;
  return written ? OkStatus() : ErrnoError("cannot write " + instance_path_);
}

}  // namespace moiety
