#include "runtime/sync/chunk.h"

#include <xxhash.h>

#include <algorithm>
#include <functional>
#include <span>

#include "core/parallel_for.h"
#include "core/text.h"
#include "kernels/device.h"
#include "runtime/sync/staging_pool.h"

namespace moiety {
namespace {

constexpr int64_t kDownloadBytes = 4 << 20;
constexpr int64_t kCachedBytes = 128 << 10;  // Small enough to stay in the CPU's cache from the copy to the checks.

StatusOr<std::byte*> Writable(const StagingMemory& memory, Range run) {
  return memory.mapping->Writable(run.begin, run.size, memory.segment && memory.segment->warm());
}

// Copies the next `size` bytes of a chunk to `to`.
using ReadNext = std::function<Status(std::byte* to, int64_t size)>;

// The pieces must hold as many bytes as are read.
ReadNext FromPieces(std::span<const std::string_view> pieces) {
  return [next = pieces.begin(), piece = std::string_view()](std::byte* to, int64_t size) mutable {
    while (size > 0) {
      if (piece.empty()) piece = *next++;
      const size_t taken = piece.copy(reinterpret_cast<char*>(to), size);
      piece.remove_prefix(taken);
      to += taken;
      size -= static_cast<int64_t>(taken);
    }
    return OkStatus();
  };
}

ReadNext FromFile(const SharedFile& file, int64_t offset) {
  return [&file, offset](std::byte* to, int64_t size) mutable -> Status {
    RETURN_IF_ERROR(file.Read(offset, to, size));
    offset += size;
    return OkStatus();
  };
}

// Copies the bytes at `from`, on the host or a device, to their runs. Evenly spaced runs of one size take one copy.
Status ScatterOnDevice(void* from, const std::vector<Range>& runs, const DeviceStaging& to) {
  constexpr int64_t kMaxStride = 1 << 30;  // CUDA has a limit.
  auto* next = static_cast<char*>(from);
  for (size_t first = 0, end = 1; first < runs.size(); first = end++) {
    const Range run = runs[first];
    const int64_t stride = end < runs.size() ? runs[end].begin - run.begin : 0;
    const auto continues = [&](size_t i) { return runs[i] == Range{runs[i - 1].begin + stride, run.size}; };
    while (stride > 0 && stride <= kMaxStride && end < runs.size() && continues(end)) ++end;
    const View source = View::Dense(next, DType::kU8, static_cast<int64_t>(end - first), run.size);
    View target = source;
    target.data = static_cast<char*>(to.memory.get()) + run.begin;
    if (target.rows > 1) target.stride = stride;
    RETURN_IF_ERROR(to.device->Transfer(source, target));
    next += source.bytes();
  }
  return OkStatus();
}

// Fills the runs of staging memory in order, and adds the bytes to `hash` if there is one.
Status Scatter(const ReadNext& read, const std::vector<Range>& runs, const StagingMemory& memory,
               XXH3_state_t* hash = nullptr) {
  for (const Range& run : runs) {
    ASSIGN_OR_RETURN(std::byte* const to, Writable(memory, run));
    for (int64_t done = 0; done < run.size; done += kCachedBytes) {
      const int64_t size = std::min(kCachedBytes, run.size - done);
      RETURN_IF_ERROR(read(to + done, size));
      if (hash != nullptr) XXH3_64bits_update(hash, to + done, size);
      if (memory.screen) memory.screen->Pass(to + done, {run.begin + done, size});
    }
  }
  return OkStatus();
}

StatusOr<uint64_t> ScatterAndHash(const Chunk& chunk, const std::vector<Range>& runs, const StagingMemory& memory,
                                  int64_t bytes) {
  const ReadNext read =
      chunk.transfer_offset ? FromFile(*memory.transfer, *chunk.transfer_offset) : FromPieces(chunk.data);
  if (memory.on_device) {
    std::vector<std::byte> joined(bytes);
    RETURN_IF_ERROR(read(joined.data(), bytes));
    RETURN_IF_ERROR(ScatterOnDevice(joined.data(), runs, *memory.on_device));
    return XXH3_64bits(joined.data(), bytes);
  }
  const std::unique_ptr<XXH3_state_t, decltype(&XXH3_freeState)> hash(XXH3_createState(), XXH3_freeState);
  if (!hash) return absl::ResourceExhaustedError("out of host memory");
  XXH3_64bits_reset(hash.get());
  RETURN_IF_ERROR(Scatter(read, runs, memory, hash.get()));
  return XXH3_64bits_digest(hash.get());
}

StatusOr<uint64_t> HashWritten(const SharedFile& file, const std::vector<Range>& runs, int64_t bytes) {
  thread_local std::string copy;
  copy.resize(bytes);
  int64_t done = 0;
  for (const Range& run : runs) {
    RETURN_IF_ERROR(file.Read(run.begin, copy.data() + done, run.size));
    done += run.size;
  }
  return XXH3_64bits(copy.data(), copy.size());
}

// One copy from the GPU: a range of the chunk's bytes, and the places in staging memory that it fills.
struct Download {
  Range source;
  std::vector<Range> runs;
};

std::vector<Download> PlanDownloads(const std::vector<Range>& runs) {
  std::vector<Download> downloads;
  int64_t at = 0;
  for (const Range& run : runs) {
    for (int64_t done = 0; done < run.size; done += kDownloadBytes) {
      const int64_t size = std::min(kDownloadBytes, run.size - done);
      if (downloads.empty() || downloads.back().source.size + size > kDownloadBytes) downloads.push_back({{at, 0}});
      downloads.back().source.size += size;
      downloads.back().runs.push_back({run.begin + done, size});
      at += size;
    }
  }
  return downloads;
}

Status CopyFromDevice(const Handover& handover, const std::vector<Range>& runs, const StagingMemory& memory) {
  const std::vector<Download> downloads = PlanDownloads(runs);
  std::vector<std::vector<char>> buffers(handover.threads);
  return ParallelFor(std::ssize(downloads), {handover.threads}, [&](int thread, int64_t index) -> Status {
    const auto& [source, places] = downloads[index];
    const View from = View::Dense(static_cast<char*>(handover.data) + source.begin, DType::kU8, 1, source.size);
    if (places.size() == 1) {
      ASSIGN_OR_RETURN(std::byte* const to, Writable(memory, places[0]));
      RETURN_IF_ERROR(handover.device->Transfer(from, View::Dense(to, DType::kU8, 1, source.size)));
      if (memory.screen) memory.screen->Pass(to, places[0]);
      return OkStatus();
    }
    std::vector<char>& buffer = buffers[thread];
    buffer.resize(std::max<size_t>(buffer.size(), source.size));
    RETURN_IF_ERROR(handover.device->Transfer(from, View::Dense(buffer.data(), DType::kU8, 1, source.size)));
    const std::string_view bytes(buffer.data(), source.size);
    return Scatter(FromPieces({&bytes, 1}), places, memory);
  });
}

}  // namespace

void FiniteScreen::Pass(const void* data, Range run) {
  const int64_t size = SizeOf(dtype_);
  if (run.begin % size != 0 || run.size % size != 0 || !AllFinite(data, dtype_, run.size / size)) finite_ = false;
}

Status StoreChunk(const Chunk& chunk, const std::vector<Range>& runs, const StagingMemory& memory,
                  const std::string& tensor) {
  int64_t bytes = 0;
  for (const Range& run : runs) bytes += run.size;
  const int elsewhere = int{chunk.written} + int{chunk.handover.has_value()} + int{chunk.transfer_offset.has_value()};
  if (elsewhere > 1) return Invalid("a chunk of ", Quoted(tensor), " names more than one place for its bytes");
  const int64_t expected = elsewhere > 0 ? 0 : bytes;
  int64_t held = 0;
  for (const std::string_view piece : chunk.data) held += std::ssize(piece);
  if (held != expected) return Invalid("a chunk of ", Quoted(tensor), " holds ", held, " bytes instead of ", expected);
  if (chunk.written && !memory.file) {
    return Invalid("a chunk of ", Quoted(tensor),
                   " says that it is in shared memory, but the push is unshared or on_device");
  }
  if (chunk.handover && memory.on_device) return ScatterOnDevice(chunk.handover->data, runs, *memory.on_device);
  if (chunk.handover) return CopyFromDevice(*chunk.handover, runs, memory);

  // Bad bytes may be stored, since the error ends the push.
  ASSIGN_OR_RETURN(const uint64_t checksum,
                   chunk.written ? HashWritten(*memory.file, runs, bytes) : ScatterAndHash(chunk, runs, memory, bytes));
  if (checksum == chunk.checksum) return OkStatus();
  return absl::DataLossError(absl::StrCat("a chunk of ", Quoted(tensor), " does not match its checksum"));
}

}  // namespace moiety
