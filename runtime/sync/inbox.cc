#include "runtime/sync/inbox.h"

#include <algorithm>

#include "core/parallel_for.h"
#include "core/stopwatch.h"
#include "core/text.h"
#include "runtime/sync/staging_pool.h"

namespace moiety {
namespace {

constexpr int64_t kTensorAlignment = 64;
constexpr int64_t kMaxStretches = 1 << 24;  // Bounds the memory of the ledgers.

bool Fits(const Extent& extent, int64_t bytes) {
  if (extent.offset < 0 || extent.size <= 0 || extent.repeats < 0 || extent.offset > bytes) return false;
  if (extent.size > bytes - extent.offset) return false;
  if (extent.repeats == 0) return true;
  return extent.stride > 0 && extent.repeats <= (bytes - extent.offset - extent.size) / extent.stride;
}

// Null unless all tensors have one float type. F64 is left out, since a finite value may still overflow when rounded.
std::shared_ptr<FiniteScreen> ScreenFor(std::span<const TensorSpec> specs) {
  const DType dtype = specs.front().dtype;
  const bool alike = std::ranges::all_of(specs, [dtype](const TensorSpec& spec) { return spec.dtype == dtype; });
  return alike && IsPlainFloat(dtype) && dtype != DType::kF64 ? std::make_shared<FiniteScreen>(dtype) : nullptr;
}

}  // namespace

int64_t Inbox::RoomFor(std::span<const TensorSpec> specs, std::span<const uint8_t> needed) {
  int64_t bytes = 0;
  for (size_t i = 0; i < specs.size(); ++i) {
    if (needed.empty() || needed[i] != 0) bytes = RoundUp(bytes, kTensorAlignment) + specs[i].sent_bytes();
  }
  return bytes;
}

HostLayout Inbox::EmptyLayout() const {
  if (memory_.on_device) return {.device_handle = memory_.on_device->handle};
  if (memory_.segment) return {.file = memory_.segment->address(), .segment = true};
  return {.file = memory_.file ? memory_.file->address() : SharedFileAddress{}};
}

StatusOr<HostLayout> Inbox::Reserve(std::span<const TensorSpec> specs, const std::vector<uint8_t>& needed,
                                    std::shared_ptr<Segment> segment, std::optional<DeviceStaging> on_device) {
  std::shared_ptr<WritableMapping> shorter;  // Outlives the lock, since unmapping is slow.
  const std::lock_guard lock(mutex_);
  RETURN_IF_ERROR(failure_);
  last_use_ = std::chrono::steady_clock::now();
  if (memory_.segment) return Remember(Invalid("tensors are declared after a BeginPush without more_tensors"));
  memory_.segment = std::move(segment);
  MOIETY_CHECK(!memory_.on_device && (!on_device || entries_.empty()), "a batch on the device is declared at once");
  if (on_device) memory_ = {.on_device = std::move(on_device)};
  if (memory_.segment) memory_.screen = ScreenFor(specs);
  if (!memory_.segment && !memory_.on_device && !memory_.file) {
    ASSIGN_OR_RETURN(memory_.file, SharedFile::Create());
  }
  if (!transfer_) {
    ASSIGN_OR_RETURN(transfer_, SharedFile::Create());
  }
  memory_.transfer = transfer_;
  HostLayout layout = EmptyLayout();
  layout.transfer = transfer_->address();
  std::string& all_names = names_.emplace_back();
  size_t letters = 0;
  for (const TensorSpec& spec : specs) letters += spec.name.size();
  all_names.reserve(letters);
  if (entries_.empty()) entries_.reserve(specs.size());
  for (size_t i = 0; i < specs.size(); ++i) {
    all_names += specs[i].name;
    Entry entry{.name = std::string_view(all_names).substr(all_names.size() - specs[i].name.size())};
    if (needed[i] != 0) {
      entry.bytes = specs[i].sent_bytes();
      entry.offset = RoundUp(file_bytes_, kTensorAlignment);
      file_bytes_ = entry.offset + entry.bytes;
      awaited_bytes_ += entry.bytes;
    }
    layout.offsets.push_back(entry.offset);
    entries_.push_back(std::move(entry));
  }
  if (memory_.on_device) return layout;
  if (memory_.segment) {
    memory_.mapping = memory_.segment->mapping();
    return layout;
  }
  RETURN_IF_ERROR(Remember(memory_.file->Grow(file_bytes_)));
  StatusOr<std::shared_ptr<WritableMapping>> longer = WritableMapping::Create(*memory_.file, file_bytes_);
  RETURN_IF_ERROR(Remember(longer.status()));
  shorter = std::exchange(memory_.mapping, *std::move(longer));
  return layout;
}

Status Inbox::Accept(const Chunk& chunk) {
  std::unique_lock lock(mutex_);
  RETURN_IF_ERROR(failure_);
  std::vector<Range> runs;
  RETURN_IF_ERROR(Remember(Claim(chunk, runs)));
  const std::string first_name(entries_[chunk.extents.front().tensor - first_tensor_].name);
  StagingMemory memory = memory_;
  ++writers_;

  lock.unlock();
  const Status stored = StoreChunk(chunk, runs, memory, first_name);
  memory = {};  // Once there are no writers, the file must be free to seal.
  lock.lock();

  --writers_;
  for (const Range& run : runs) awaited_bytes_ -= run.size;
  last_use_ = std::chrono::steady_clock::now();
  return Remember(stored);
}

Status Inbox::Claim(const Chunk& chunk, std::vector<Range>& runs) {
  if (chunk.extents.empty()) return Invalid("a chunk has no extents");
  int64_t room = chunk.handover ? chunk.handover->bytes : kMaxChunkBytes;
  for (Extent extent : chunk.extents) {
    for (int64_t left = std::max<int64_t>(extent.whole_tensors, 1); left > 0; --left, ++extent.tensor) {
      RETURN_IF_ERROR(ClaimExtent(chunk, extent, room, runs));
    }
  }
  return OkStatus();
}

Status Inbox::ClaimExtent(const Chunk& chunk, Extent extent, int64_t& room, std::vector<Range>& runs) {
  const int64_t index = extent.tensor - first_tensor_;
  if (index < 0) return Invalid("a chunk names tensor ", extent.tensor, ", which has been flushed or committed");
  if (index >= std::ssize(entries_)) return Invalid("a chunk names tensor ", extent.tensor, ", which is not declared");
  Entry& entry = entries_[index];
  if (entry.offset == kNotNeeded) return Invalid("this host does not need ", Quoted(entry.name), "; do not send it");
  if (extent.whole_tensors > 0) extent = {.size = entry.bytes};
  if (!Fits(extent, entry.bytes)) {
    return Invalid("a chunk reaches outside the ", entry.bytes, " bytes of ", Quoted(entry.name), ": offset ",
                   extent.offset, ", size ", extent.size, ", repeats ", extent.repeats, ", stride ", extent.stride);
  }
  if (extent.repeats >= room / extent.size) {
    if (chunk.handover)
      return Invalid("a chunk of ", Quoted(entry.name), " reaches outside the GPU memory handed over");
    return Invalid("a chunk is larger than ", BytesText(kMaxChunkBytes));
  }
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
  HostLayout layout = EmptyLayout();
  for (const Entry& entry : entries_) layout.offsets.push_back(entry.offset);
  layout.finite = memory_.screen && memory_.screen->finite();
  first_tensor_ += std::ssize(entries_);
  entries_.clear();
  names_.clear();
  file_bytes_ = stretches_ = 0;
  StagingMemory memory = std::exchange(memory_, {});
  if (!memory.file) return layout;
  std::shared_ptr<SharedFile> earlier = std::exchange(sealed_, memory.file);
  lock.unlock();

  if (earlier) RunDetached([closing = std::move(earlier)] {});  // Freeing its pages is slow.
  memory.mapping.reset();
  if (const Status sealed = memory.file->Seal(); !sealed.ok()) return Fail(sealed);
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

void Inbox::End(const Status& cause) {
  StagingMemory memory;  // Outlives the lock, since freeing it is slow.
  const std::lock_guard lock(mutex_);
  failure_.Update(cause);
  memory.on_device.swap(memory_.on_device);
}

StatusOr<double> Inbox::IdleSeconds() const {
  const std::lock_guard lock(mutex_);
  RETURN_IF_ERROR(failure_);
  return SecondsSince(last_use_);
}

int64_t Inbox::awaited_bytes() const {
  const std::lock_guard lock(mutex_);
  return awaited_bytes_;
}

}  // namespace moiety
