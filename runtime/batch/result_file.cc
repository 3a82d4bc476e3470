#include "runtime/batch/result_file.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <fstream>

#include "core/log.h"
#include "core/same_file.h"
#include "runtime/batch/request_id.h"
#include "runtime/batch/request_line.h"
#include "runtime/batch/result_line.h"

namespace moiety {
namespace {

// An earlier report may be replaced, but no other file.
Status CheckReport(const GenerateOptions& options) {
  const std::string& path = options.report;
  if (path.empty()) return OkStatus();
  if (SameFile(path, options.input) || SameFile(path, options.output)) {
    return Invalid("--report needs a file of its own, and ", path, " is the input or the output");
  }
  const size_t slash = path.rfind('/');
  const std::string folder = slash == std::string::npos ? "." : path.substr(0, slash + 1);
  struct stat facts = {};
  if (stat(path.c_str(), &facts) != 0) {
    return access(folder.c_str(), W_OK) == 0 ? OkStatus() : ErrnoError("cannot write " + path);
  }
  if (!S_ISREG(facts.st_mode)) return Invalid("--report must be an ordinary file, and ", path, " is not");
  std::string start(kReportStart.size(), '\0');
  std::ifstream(path).read(start.data(), std::ssize(start));
  if (facts.st_size == 0 || start == kReportStart || options.overwrite) return OkStatus();
  return absl::AlreadyExistsError(absl::StrCat(path, " exists and is not a report; pass --overwrite to replace it"));
}

// Whether `tail` could be the start of a result line. After a crash of the machine, its rest may read as NUL bytes.
bool IsHalfWritten(std::string_view tail) {
  constexpr std::string_view kStart = "{\"id\":";
  tail = tail.substr(0, tail.find('\0'));
  return tail.starts_with(kStart) || kStart.starts_with(tail);
}

// The descriptor of the standard stream that `path` names, or -1. Such a stream must be duplicated, not opened by name:
// if it is redirected to a file, opening it again would give it a second offset, and the log would overwrite results.
int StandardStream(const std::string& path) {
  if (path == "-" || path == "/dev/stdout" || path == "/dev/fd/1" || path == "/proc/self/fd/1") return STDOUT_FILENO;
  return path == "/dev/stderr" || path == "/dev/fd/2" || path == "/proc/self/fd/2" ? STDERR_FILENO : -1;
}

}  // namespace

StatusOr<std::unique_ptr<ResultFile>> ResultFile::Open(const GenerateOptions& options) {
  const std::string& path = options.output;
  if (SameFile(path, options.input)) return Invalid("--output is the input file, ", path);
  constexpr int kFlags = O_WRONLY | O_APPEND | O_CLOEXEC | O_CREAT;
  const int stream = StandardStream(path);
  int file = stream >= 0 ? fcntl(stream, F_DUPFD_CLOEXEC, 0) : open(path.c_str(), kFlags | O_EXCL, 0666);
  const bool created = file >= 0 && stream < 0;
  if (file < 0 && errno == EEXIST) file = open(path.c_str(), kFlags, 0666);
  struct stat facts = {};
  if (file < 0 || fstat(file, &facts) != 0) return ErrnoError("cannot write " + path);
  auto results = std::make_unique<ResultFile>(path, file, created);
  RETURN_IF_ERROR(CheckReport(options));
  results->regular_ = stream < 0 && S_ISREG(facts.st_mode);
  if (!results->regular_ && options.resume)
    return Invalid("--resume must read ", path, " back, and it is no ordinary file");
  if (!results->regular_) return results;

  // Any other error is ignored, because some cluster file systems have no locks.
  if (flock(file, LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK) {
    results->created_ = false;
    return absl::FailedPreconditionError(absl::StrCat("another job is writing ", path));
  }
  if (options.resume) {
    RETURN_IF_ERROR(results->ReadEarlier());
  } else if (facts.st_size > 0 && !options.overwrite) {
    return absl::AlreadyExistsError(
        absl::StrCat(path, " exists; pass --resume to complete it, or --overwrite to replace it"));
  }
  return results;
}

ResultFile::~ResultFile() {
  if (created_) unlink(path_.c_str());
  close(file_);
}

Status ResultFile::CheckComputedBy(const Provenance& provenance) const {
  for (const auto& [computed_by, line] : computed_by_) {
    if (computed_by.is_null()) {
      LogWarning(path_, " has results from Moiety 0.1.0, which did not record its model; they are kept unchecked");
    } else if (const Status same = provenance.CheckSame(computed_by); !same.ok()) {
      return Invalid("cannot resume: line ", line, " of ", path_, " was computed with ", same.message(),
                     "; resume with the model, adapters and flags that began it, or choose a new --output");
    }
  }
  return OkStatus();
}

Status ResultFile::Begin() {
  created_ = false;
  return !regular_ || ftruncate(file_, kept_bytes_) == 0 ? OkStatus() : WriteError();
}

Status ResultFile::Append(std::string_view lines) {
  while (!lines.empty()) {
    const ssize_t put = write(file_, lines.data(), lines.size());
    if (put < 0 && errno != EINTR) return WriteError();
    if (put > 0) lines.remove_prefix(put);
  }
  return OkStatus();
}

Status ResultFile::Finish() { return !regular_ || fsync(file_) == 0 ? OkStatus() : WriteError(); }

Status ResultFile::ReadEarlier() {
  std::ifstream in(path_, std::ios::binary);
  if (!in) return ErrnoError("cannot read " + path_);
  std::string line;
  for (int64_t number = 1; std::getline(in, line); ++number) {
    const StatusOr<ParsedResult> result = ParseResultLine(line);
    // A last line without its newline is dropped, unless it is a request: then the file is someone's input.
    if (in.eof() && IsHalfWritten(line) && !ParseRequestLine({.text = line}).request.ok()) break;
    if (in.eof() || !result.ok()) {
      return Invalid("cannot resume: line ", number, " of ", path_, " is not a result of moiety generate");
    }
    kept_bytes_ += std::ssize(line) + 1;
    EarlierResults& earlier = earlier_[IdKey(result->id)];
    if (const std::optional<int> index = result->index) {
      earlier.samples.resize(std::max<size_t>(earlier.samples.size(), *index + 1));
      earlier.samples[*index] = true;
      if (earlier.request_hash.empty()) earlier.request_hash = result->request_hash;
      computed_by_.try_emplace(result->computed_by, number);
    } else {
      earlier.failed = true;
    }
  }
  return in.bad() ? ErrnoError("cannot read " + path_) : OkStatus();
}

Status ResultFile::WriteError() const {
  const Status error = ErrnoError("cannot write " + path_);
  return {error.code(), absl::StrCat(error.message(), regular_ ? "; --resume keeps the results so far" : "")};
}

}  // namespace moiety
