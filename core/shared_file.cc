#include "core/shared_file.h"

#include <absl/cleanup/cleanup.h>
#include <fcntl.h>
#include <sys/mman.h>
#include <sys/random.h>
#include <sys/stat.h>
#include <unistd.h>

#include <array>
#include <cerrno>

#include "core/parallel_for.h"
#include "core/text.h"

#ifndef MADV_POPULATE_WRITE  // glibc has it from 2.35 on.
#define MADV_POPULATE_WRITE 23
#endif

namespace moiety {
namespace {

constexpr int64_t kUnmapAsideBytes = 8 << 20;
constexpr int64_t kUnmapStepBytes = 4 << 20;

// Repeats a pread or pwrite until all bytes have moved.
template <typename Move>
Status MoveAll(int64_t bytes, const char* what, const Move& move) {
  for (int64_t done = 0; done < bytes;) {
    const ssize_t moved = move(done, bytes - done);
    if (moved < 0 && errno == EINTR) continue;
    if (moved < 0) return ErrnoError(what);
    if (moved == 0) return absl::DataLossError(absl::StrCat(what, ": it is shorter than it was made"));
    done += moved;
  }
  return OkStatus();
}

// Unmaps in small pieces, because each munmap blocks every thread of the process that maps memory or starts a thread.
void Unmap(const std::byte* data, int64_t bytes) {
  for (int64_t done = 0; done < bytes; done += kUnmapStepBytes) {
    munmap(const_cast<std::byte*>(data) + done, std::min(kUnmapStepBytes, bytes - done));
  }
}

// Giving back a gigabyte takes about 0.1 s, and the last owner of an adapter is often the thread that runs steps.
void UnmapAside(const std::byte* data, int64_t bytes) {
  if (bytes < kUnmapAsideBytes) return Unmap(data, bytes);
  RunDetached([data, bytes] { Unmap(data, bytes); });
}

bool LinksTo(const std::string& path, const std::string& name) {
  std::array<char, 128> target{};
  const ssize_t size = readlink(path.c_str(), target.data(), target.size());
  return size > 0 && std::string(target.data(), size).starts_with("/memfd:" + name);
}

}  // namespace

StatusOr<std::unique_ptr<SharedFile>> SharedFile::Create() {
  SharedFileAddress address{.pid = getpid(), .name = "moiety-" + RandomToken()};
  address.fd = memfd_create(address.name.c_str(), MFD_CLOEXEC | MFD_ALLOW_SEALING);
  if (address.fd < 0) return ErrnoError("cannot create staging memory");
  std::unique_ptr<SharedFile> file(new SharedFile(std::move(address)));
  if (fcntl(file->address_.fd, F_ADD_SEALS, F_SEAL_SHRINK) != 0) return ErrnoError("cannot seal staging memory");
  return file;
}

SharedFile::~SharedFile() { close(address_.fd); }

Status SharedFile::Grow(int64_t bytes) const {
  if (ftruncate(address_.fd, bytes) != 0) return ErrnoError("cannot grow staging memory to " + BytesText(bytes));
  return OkStatus();
}

Status SharedFile::Write(int64_t offset, const void* data, int64_t bytes) const {
  return MoveAll(bytes, "cannot write to staging memory", [&](int64_t done, int64_t left) {
    return pwrite(address_.fd, static_cast<const char*>(data) + done, left, offset + done);
  });
}

Status SharedFile::Read(int64_t offset, void* data, int64_t bytes) const {
  return MoveAll(bytes, "cannot read staging memory", [&](int64_t done, int64_t left) {
    return pread(address_.fd, static_cast<char*>(data) + done, left, offset + done);
  });
}

Status SharedFile::Seal() const {
  if (fcntl(address_.fd, F_ADD_SEALS, F_SEAL_GROW | F_SEAL_WRITE) == 0) return OkStatus();
  if (errno == EBUSY) return absl::FailedPreconditionError("a sender still has the shared memory mapped for writing");
  return ErrnoError("cannot seal staging memory");
}

StatusOr<std::shared_ptr<WritableMapping>> WritableMapping::Create(const SharedFile& file, int64_t bytes) {
  bytes = std::max<int64_t>(bytes, 1);
  void* data = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, file.address().fd, 0);
  if (data == MAP_FAILED) return ErrnoError(absl::StrCat("cannot map ", BytesText(bytes), " of staging memory"));
  return std::shared_ptr<WritableMapping>(new WritableMapping(static_cast<std::byte*>(data), bytes));
}

WritableMapping::~WritableMapping() { Unmap(data_, bytes_); }

StatusOr<std::byte*> WritableMapping::Writable(int64_t offset, int64_t bytes, bool warm) {
  MOIETY_CHECK(offset >= 0 && offset + bytes <= bytes_, "a write lies outside its mapping");
  std::byte* const start = data_ + offset;
  if (warm) return start;
  // This costs one call instead of a fault for each page, and gives an error instead of SIGBUS. Linux before 5.14
  // answers EINVAL.
  const int64_t before = offset % sysconf(_SC_PAGESIZE);
  if (madvise(start - before, before + bytes, MADV_POPULATE_WRITE) == 0 || errno == EINVAL) return start;
  return absl::ResourceExhaustedError("the host has no memory left for staging");
}

StatusOr<std::shared_ptr<const std::byte>> MapSharedFile(const SharedFileAddress& address) {
  const std::string path = absl::StrCat("/proc/", address.pid, "/fd/", address.fd);
  if (!LinksTo(path, address.name)) {
    return absl::FailedPreconditionError(absl::StrCat(
        "cannot find the staging memory at ", path, "; the ranks of a host must run as one user in one PID namespace"));
  }
  const int fd = open(path.c_str(), O_RDONLY | O_CLOEXEC);
  if (fd < 0) return ErrnoError("cannot open the staging memory at " + path);
  const absl::Cleanup closer = [fd] { close(fd); };
  struct stat info {};
  if (fstat(fd, &info) != 0) return ErrnoError("cannot measure staging memory");
  const int64_t bytes = std::max<int64_t>(info.st_size, 1);
  void* data = mmap(nullptr, bytes, PROT_READ, MAP_PRIVATE, fd, 0);
  if (data == MAP_FAILED) return ErrnoError(absl::StrCat("cannot map ", BytesText(bytes), " of staging memory"));
  return std::shared_ptr<const std::byte>(static_cast<const std::byte*>(data),
                                          [bytes](const std::byte* start) { UnmapAside(start, bytes); });
}

std::string RandomToken() {
  std::array<uint64_t, 2> words{};
  MOIETY_CHECK(getrandom(words.data(), sizeof(words), 0) == sizeof(words), "the system gave no random bytes");
  return absl::StrCat(absl::Hex(words[0], absl::kZeroPad16), absl::Hex(words[1], absl::kZeroPad16));
}

}  // namespace moiety
