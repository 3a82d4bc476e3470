#include "runtime/sync/inbox.h"

#include <xxhash.h>

#include "core/text.h"

namespace moiety {
namespace {

constexpr int64_t kTensorAlignment = 64;
constexpr int64_t kMaxStretches = 1 << 24;  // Bounds the memory of the ledgers.

// `runs` are the chunk's places in the file, in the order of its bytes.
Status Store(const Chunk& chunk, const std::vector<Range>& runs, const SharedFile& file, const std::string& tensor) {
  int64_t bytes = 0;
  for (const Range& run : runs) bytes += run.size;
  const int64_t expected = chunk.written ? 0 : bytes;
  if (std::ssize(chunk.data) != expected) {
    return Invalid("a chunk of ", Quoted(tensor), " holds ", chunk.data.size(), " bytes instead of ", expected);
  }
  std::string_view data = chunk.data;
  if (chunk.written) {
    thread_local std::string copy;
    copy.resize(bytes);
    int64_t done = 0;
    for (const Range& run : runs) {
      RETURN_IF_ERROR(file.Read(run.begin, copy.data() + done, run.size));
      done += run.size;
    }
    data = copy;
  }
  if (XXH3_64bits(data.data(), data.size()) != chunk.checksum) {
    return absl::DataLossError(absl::StrCat("a chunk of ", Quoted(tensor), " does not match its checksum"));
  }
  if (chunk.written) return OkStatus();
  for (const Range& run : runs) {
    RETURN_IF_ERROR(file.Write(run.begin, data.data(), run.size));
    data.remove_prefix(run.size);
  }
  return OkStatus();
}

bool Fits(const Extent& extent, int64_t bytes) {
  if (extent.offset < 0 || extent.size <= 0 || extent.repeats < 0 || extent.offset > bytes) return false;
  if (extent.size > bytes - extent.offset) return false;
  if (extent.repeats == 0) return true;
  return extent.stride > 0 && extent.repeats <= (bytes - extent.offset - extent.size) / extent.stride;
}

}  // namespace

StatusOr<HostLayout> Inbox::Reserve(std::span<const TensorSpec> specs, const std::vector<uint8_t>& needed) {
  const std::lock_guard lock(mutex_);
  RETURN_IF_ERROR(failure_);
  last_use_ = std::chrono::steady_clock::now();
  if (!file_) {
    ASSIGN_OR_RETURN(file_, SharedFile::Create());
  }
  HostLayout layout{.file = file_->address()};
  for (size_t i = 0; i < specs.size(); ++i) {
    Entry entry{.name = specs[i].name};
    if (needed[i] != 0) {
      entry.bytes = specs[i].sent_bytes();
      entry.offset = RoundUp(file_bytes_, kTensorAlignment);
      file_bytes_ = entry.offset + entry.bytes;
      awaited_bytes_ += entry.bytes;
    }
    layout.offsets.push_back(entry.offset);
    entries_.push_back(std::move(entry));
  }
  RETURN_IF_ERROR(Remember(file_->Grow(file_bytes_)));
  return layout;
}

Status Inbox::Accept(const Chunk& chunk) {
  std::unique_lock lock(mutex_);
  RETURN_IF_ERROR(failure_);
  if (chunk.extents.empty()) return Remember(Invalid("a chunk has no extents"));
  std::vector<Range> runs;
  int64_t room = kMaxChunkBytes;
  for (const Extent& extent : chunk.extents) RETURN_IF_ERROR(Remember(Claim(extent, room, runs)));
  const std::string first_name = entries_[chunk.extents.front().tensor - first_tensor_].name;
  const std::shared_ptr<SharedFile> file = file_;
  ++writers_;

  lock.unlock();
  const Status stored = Store(chunk, runs, *file, first_name);
  lock.lock();

  --writers_;
  awaited_bytes_ -= kMaxChunkBytes - room;
  last_use_ = std::chrono::steady_clock::now();
  return Remember(stored);
}

Status Inbox::Claim(const Extent& extent, int64_t& room, std::vector<Range>& runs) {
  const int64_t index = extent.tensor - first_tensor_;
  if (index < 0) return Invalid("a chunk names tensor ", extent.tensor, ", which has been flushed or committed");
  if (index >= std::ssize(entries_)) return Invalid("a chunk names tensor ", extent.tensor, ", which is not declared");
  Entry& entry = entries_[index];
  if (entry.offset == kNotNeeded) return Invalid("this host does not need ", Quoted(entry.name), "; do not send it");
  if (!Fits(extent, entry.bytes)) {
    return Invalid("a chunk reaches outside the ", entry.bytes, " bytes of ", Quoted(entry.name), ": offset ",
                   extent.offset, ", size ", extent.size, ", repeats ", extent.repeats, ", stride ", extent.stride);
  }
  if (extent.repeats >= room / extent.size) return Invalid("a chunk is larger than ", BytesText(kMaxChunkBytes));
  for (int64_t i = 0; i <= extent.repeats; ++i) {
    const Range run{extent.offset + i * extent.stride, extent.size};
    stretches_ -= entry.ledger.stretches();
    if (!entry.ledger.Add(run)) {
      return Invalid("bytes ", run.begin, " to ", run.end(), " of ", Quoted(entry.name),
                     " overlap bytes that were sent before; each must come from one sender, once");
    }
    stretches_ += entry.ledger.stretches();
    if (stretches_ > kMaxStretches) {
      return absl::ResourceExhaustedError("the tensors come in too many separate pieces; send larger slices");
    }
    if (!runs.empty() && runs.back().end() == entry.offset + run.begin) {
      runs.back().size += run.size;
    } else {
      runs.push_back({entry.offset + run.begin, run.size});
    }
    room -= run.size;
  }
  return OkStatus();
}

Status Inbox::CheckComplete() const {
  if (writers_ > 0) return absl::FailedPreconditionError("chunks are still arriving; wait for every upload to end");
  for (const Entry& entry : entries_) {
    if (const std::optional<Range> gap = entry.ledger.FirstGap(entry.bytes)) {
      return absl::FailedPreconditionError(
          absl::StrCat("bytes ", gap->begin, " to ", gap->end(), " of ", Quoted(entry.name), " never arrived"));
    }
  }
  return OkStatus();
}

StatusOr<HostLayout> Inbox::Seal() {
  std::unique_lock lock(mutex_);
  RETURN_IF_ERROR(Remember(CheckComplete()));
  HostLayout layout;
  if (!file_) return layout;
  layout.file = file_->address();
  for (const Entry& entry : entries_) layout.offsets.push_back(entry.offset);
  first_tensor_ += std::ssize(entries_);
  entries_.clear();
  file_bytes_ = stretches_ = 0;
  const std::shared_ptr<SharedFile> file = sealed_ = std::move(file_);
  lock.unlock();

  if (const Status sealed = file->Seal(); !sealed.ok()) return Fail(sealed);
  return layout;
}

void Inbox::Release() {
  std::shared_ptr<SharedFile> closing;  // Outlives the lock, since freeing its pages is slow.
  const std::lock_guard lock(mutex_);
  closing.swap(sealed_);
}

Status Inbox::Remember(const Status& status) {
  failure_.Update(status);
  return failure_;
}

Status Inbox::Fail(const Status& cause) {
  const std::lock_guard lock(mutex_);
  return Remember(cause);
}

StatusOr<double> Inbox::IdleSeconds() const {
  const std::lock_guard lock(mutex_);
  RETURN_IF_ERROR(failure_);
  return std::chrono::duration<double>(std::chrono::steady_clock::now() - last_use_).count();
}

int64_t Inbox::awaited_bytes() const {
  const std::lock_guard lock(mutex_);
  return awaited_bytes_;
}

}  // namespace moiety
