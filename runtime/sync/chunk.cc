#include "runtime/sync/chunk.h"

#include <xxhash.h>

#include <algorithm>
#include <span>

#include "core/parallel_for.h"
#include "core/text.h"
#include "kernels/device.h"
#include "runtime/sync/staging_pool.h"

namespace moiety {
namespace {

constexpr int64_t kDownloadBytes = 4 << 20;
constexpr int64_t kCachedBytes = 128 << 10;  // Hashed, searched and copied while a core's cache has them.

StatusOr<std::byte*> Writable(const StagingMemory& memory, Range run) {
  return memory.mapping->Writable(run.begin, run.size, memory.segment && memory.segment->warm());
}

// Reads pieces as one run of bytes.
class Joiner {
 public:
  explicit Joiner(std::span<const std::string_view> pieces) : next_(pieces.begin()) {}

  void Read(std::byte* to, size_t size) {
    while (size > 0) {
      if (piece_.empty()) piece_ = *next_++;
      const size_t taken = piece_.copy(reinterpret_cast<char*>(to), size);
      piece_.remove_prefix(taken);
      to += taken;
      size -= taken;
    }
  }

 private:
  std::span<const std::string_view>::iterator next_;
  std::string_view piece_;
};

// Adds the bytes to `hash` too, if there is one.
Status Scatter(std::span<const std::string_view> data, const std::vector<Range>& runs, const StagingMemory& memory,
               XXH3_state_t* hash = nullptr) {
  Joiner source(data);
  for (const Range& run : runs) {
    ASSIGN_OR_RETURN(std::byte* const to, Writable(memory, run));
    for (int64_t done = 0; done < run.size; done += kCachedBytes) {
      const int64_t size = std::min(kCachedBytes, run.size - done);
      source.Read(to + done, size);
      if (hash != nullptr) XXH3_64bits_update(hash, to + done, size);
      if (memory.screen) memory.screen->Pass(to + done, {run.begin + done, size});
    }
  }
  return OkStatus();
}

StatusOr<uint64_t> ScatterAndHash(std::span<const std::string_view> data, const std::vector<Range>& runs,
                                  const StagingMemory& memory) {
  const std::unique_ptr<XXH3_state_t, decltype(&XXH3_freeState)> hash(XXH3_createState(), XXH3_freeState);
  if (!hash) return absl::ResourceExhaustedError("out of host memory");
  XXH3_64bits_reset(hash.get());
  RETURN_IF_ERROR(Scatter(data, runs, memory, hash.get()));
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

// One copy from the device.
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

Status TakeOver(const Handover& handover, const std::vector<Range>& runs, const StagingMemory& memory) {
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
    return Scatter({&bytes, 1}, places, memory);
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
  const int64_t expected = chunk.written || chunk.handover ? 0 : bytes;
  int64_t held = 0;
  for (const std::string_view piece : chunk.data) held += std::ssize(piece);
  if (held != expected) return Invalid("a chunk of ", Quoted(tensor), " holds ", held, " bytes instead of ", expected);
  if (chunk.written && (chunk.handover || !memory.file)) {
    return Invalid("a chunk of ", Quoted(tensor), " says that it is in shared memory, but the push is unshared");
  }
  if (chunk.handover) return TakeOver(*chunk.handover, runs, memory);

  // Bad bytes may be stored, since the error ends the push.
  ASSIGN_OR_RETURN(const uint64_t checksum,
                   chunk.written ? HashWritten(*memory.file, runs, bytes) : ScatterAndHash(chunk.data, runs, memory));
  if (checksum == chunk.checksum) return OkStatus();
  return absl::DataLossError(absl::StrCat("a chunk of ", Quoted(tensor), " does not match its checksum"));
}

}  // namespace moiety
