// Shared memory between the processes of one host: one creates and fills a file in memory, and the others map it.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>

#include "core/status.h"

namespace moiety {

// What another process needs to open the file, as /proc/<pid>/fd/<fd>.
struct SharedFileAddress {
  int32_t pid = 0;
  int32_t fd = -1;
  std::string name;  // Unique, so that a reused pid or descriptor is noticed.
};

// A file in memory, owned by the process that creates it. It is a memfd, because /dev/shm is tiny in containers and
// keeps its files after a crash.
class SharedFile {
 public:
  static StatusOr<std::unique_ptr<SharedFile>> Create();
  SharedFile(const SharedFile&) = delete;
  SharedFile& operator=(const SharedFile&) = delete;
  ~SharedFile();

  const SharedFileAddress& address() const { return address_; }

  // Any thread may call these. Growing takes no memory until bytes are written.
  Status Grow(int64_t bytes) const;
  Status Write(int64_t offset, const void* data, int64_t bytes) const;
  Status Read(int64_t offset, void* data, int64_t bytes) const;
  // From now on no process can change the contents, so what has been checked stays as it is.
  Status Seal() const;

 private:
  explicit SharedFile(SharedFileAddress address) : address_(std::move(address)) {}

  SharedFileAddress address_;
};

// A writable mapping of a SharedFile. It lets several threads fill the file at once, whereas Linux runs calls of
// SharedFile::Write one at a time. The file cannot be sealed while this mapping exists.
class WritableMapping {
 public:
  // Maps the file's first `bytes`.
  static StatusOr<std::shared_ptr<WritableMapping>> Create(const SharedFile& file, int64_t bytes);
  WritableMapping(const WritableMapping&) = delete;
  WritableMapping& operator=(const WritableMapping&) = delete;
  ~WritableMapping();

  const std::byte* data() const { return data_; }
  int64_t bytes() const { return bytes_; }
  // Allocates the memory pages of this range and returns its address, or an error if the host has no memory left. Pass
  // `warm` to skip the allocation if the range has been written before. Thread-safe.
  StatusOr<std::byte*> Writable(int64_t offset, int64_t bytes, bool warm);

 private:
  WritableMapping(std::byte* data, int64_t bytes) : data_(data), bytes_(bytes) {}

  std::byte* data_;
  int64_t bytes_;
};

// Maps all of a sealed file of this host, read-only. The mapping may outlive the SharedFile.
StatusOr<std::shared_ptr<const std::byte>> MapSharedFile(const SharedFileAddress& address);

// 32 hexadecimal digits that cannot be guessed.
std::string RandomToken();

}  // namespace moiety
