// The kernels read and write dense device memory. Anything else passes through a lane's buffer, a piece at a time.
#include "kernels/cuda/twelve_bits/memory.h"

#include <algorithm>
#include <atomic>

#include "core/parallel_for.h"
#include "core/text.h"
#include "kernels/cuda/virtual_memory.h"

namespace moiety::cuda {
namespace {

constexpr int kLanes = 8;
constexpr int64_t kBufferValues = 2 << 20;
constexpr int kMostChunks = 1 << 14;

Status Checked(cudaError_t result) { return CudaStatus(result, "converting 12-bit weights"); }

StatusOr<Buffer> AllocatePlain(int64_t bytes) {
  void* data = nullptr;
  RETURN_IF_ERROR(Checked(cudaMalloc(&data, bytes)));
  return Buffer(data, cudaFree);
}

// The same bytes as BF16 values, in one row if they are dense.
View AsValues(const View& view, bool flat) {
  const int64_t size = SizeOf(view.dtype);
  MOIETY_CHECK(view.cols * size % 2 == 0 && (view.rows == 1 || view.stride * size % 2 == 0), "a copy splits a value");
  const View values = {view.data, DType::kBF16, view.rows, view.cols * size / 2, view.stride * size / 2};
  return flat ? values.Shaped(1, values.elements()) : values;
}

bool KernelsCanUse(const View& view) {
  cudaPointerAttributes attributes = {};
  cudaPointerGetAttributes(&attributes, view.data);
  return attributes.type == cudaMemoryTypeDevice && view.dense() && reinterpret_cast<uintptr_t>(view.data) % 2 == 0;
}

// Calls visit(from, to) for pieces of a copy that fit a lane's buffer. Where it can, it cuts between blocks of a matrix
// with `cols` columns.
template <typename Visit>
Status CutCopy(const View& from, const View& to, int64_t cols, Visit visit) {
  const int64_t band = kTwelveBitRows * cols;
  const int64_t most = band <= kBufferValues ? kBufferValues / band * band : kBufferValues;
  const int64_t width = std::min(from.cols, most);
  for (int64_t row = 0; row < from.rows; row += most / width) {
    for (int64_t col = 0; col < from.cols; col += width) {
      const auto piece = [&](const View& view) {
        return view.Rows(row, std::min(most / width, view.rows - row)).Cols(col, std::min(width, view.cols - col));
      };
      RETURN_IF_ERROR(visit(piece(from), piece(to)));
    }
  }
  return OkStatus();
}

// The most blocks that a run shares with its neighbours. Another copy may change those, so what they will need cannot
// be counted beforehand.
int64_t SharedBlocks(const TwelveBitValues& run) { return run.whole_blocks() ? 0 : 2 * run.cols / kTwelveBitCols; }

}  // namespace

// A stream with a buffer and a counter. All lanes are made at the start, so that a copy never lacks memory for one.
struct TwelveBitMemory::Lane {
  Lane() = default;
  Lane(const Lane&) = delete;
  Lane& operator=(const Lane&) = delete;
  ~Lane() {
    if (stream != nullptr) cudaStreamDestroy(stream);
  }

  Status Open() {
    // Ahead of the queue, whose kernels would otherwise keep every multiprocessor for a whole step.
    RETURN_IF_ERROR(Checked(cudaStreamCreateWithPriority(&stream, cudaStreamNonBlocking, /*priority=*/-1)));
    ASSIGN_OR_RETURN(memory, AllocatePlain(kBufferValues * sizeof(uint16_t) + sizeof(int32_t)));
    return OkStatus();
  }
  Status Finish() const {
    RETURN_IF_ERROR(Checked(cudaGetLastError()));
    return Checked(cudaStreamSynchronize(stream));
  }

  View BufferLike(const View& piece) const { return View::Dense(memory.get(), DType::kBF16, piece.rows, piece.cols); }
  int32_t* counter() const { return reinterpret_cast<int32_t*>(static_cast<uint16_t*>(memory.get()) + kBufferValues); }

  cudaStream_t stream = nullptr;
  Buffer memory;
};

TwelveBitMemory::TwelveBitMemory(int gpu, Arena& weights, Transfers& transfers)
    : gpu_(gpu), weights_(weights), transfers_(transfers) {}

TwelveBitMemory::~TwelveBitMemory() = default;

Status TwelveBitMemory::Open() {
  RETURN_IF_ERROR(Checked(LoadTwelveBitKernels()));
  while (idle_lanes_.size() < kLanes) {
    auto lane = std::make_unique<Lane>();
    RETURN_IF_ERROR(lane->Open());
    idle_lanes_.push_back(std::move(lane));
  }
  ASSIGN_OR_RETURN(chunk_table_, AllocatePlain(kMostChunks * sizeof(void*)));
  ASSIGN_OR_RETURN(queue_counter_, AllocatePlain(sizeof(int32_t)));
  ASSIGN_OR_RETURN(Buffer used, weights_.Allocate(sizeof(int32_t)));
  pool_ = {.chunks = static_cast<ExtensionPool::Chunk**>(chunk_table_.get()),
           .used = static_cast<int32_t*>(used.get())};
  pool_memory_.push_back(std::move(used));
  return OkStatus();
}

StatusOr<Buffer> TwelveBitMemory::Allocate(int64_t rows, int64_t cols) {
  MOIETY_CHECK(FitsTwelveBits(rows, cols), rows, " x ", cols, " values are not whole blocks");
  const std::lock_guard lock(mutex_);
  if (pool_memory_.empty()) RETURN_IF_ERROR(Open());
  const int64_t bytes = rows * cols * SizeOf(DType::kBF16);
  ASSIGN_OR_RETURN(const Buffer blocks, weights_.Allocate(TwelveBitBytes(rows, cols)));
  ASSIGN_OR_RETURN(const std::shared_ptr<VirtualMemory> addresses, VirtualMemory::Reserve(gpu_, bytes));
  matrices_[addresses->data()] = {static_cast<char*>(blocks.get()), cols, bytes};
  return Buffer(addresses->data(), [this, blocks, addresses](void* /*data*/) {
    const std::lock_guard lock(mutex_);
    matrices_.erase(addresses->data());
  });
}

std::optional<TwelveBitValues> TwelveBitMemory::Find(const View& view) const {
  const std::lock_guard lock(mutex_);
  const auto after = matrices_.upper_bound(view.as<char>());
  if (after == matrices_.begin() || view.elements() == 0) return std::nullopt;
  const auto& [start, matrix] = *std::prev(after);
  const int64_t offset = view.as<char>() - start;
  if (offset >= matrix.bytes) return std::nullopt;
  const View values = AsValues(view, view.dense());
  MOIETY_CHECK(offset % 2 == 0 && offset + 2 * ((values.rows - 1) * values.stride + values.cols) <= matrix.bytes,
               "a view splits a value, or leaves its matrix");
  return TwelveBitValues{matrix.blocks, matrix.cols, offset / 2, values.cols, values.rows, values.stride};
}

Status TwelveBitMemory::OnLane(const std::function<Status(Lane&)>& work) {
  std::unique_lock lock(mutex_);
  lane_returned_.wait(lock, [this] { return !idle_lanes_.empty(); });
  std::unique_ptr<Lane> lane = std::move(idle_lanes_.back());
  idle_lanes_.pop_back();
  lock.unlock();
  Status status = work(*lane);
  lock.lock();
  idle_lanes_.push_back(std::move(lane));
  lane_returned_.notify_one();
  return status;
}

Status TwelveBitMemory::Read(Lane& lane, const TwelveBitValues& from, void* to) {
  const std::shared_lock lock(contents_mutex_);
  UnpackTwelveBits(lane.stream, from, static_cast<uint16_t*>(to));
  return lane.Finish();
}

StatusOr<int64_t> TwelveBitMemory::Pack(Lane& lane, PackPass pass, const uint16_t* from, const TwelveBitValues& to) {
  int32_t count = 0;
  if (pass != PackPass::kExtend)
    RETURN_IF_ERROR(Checked(cudaMemsetAsync(lane.counter(), 0, sizeof(count), lane.stream)));
  PackTwelveBits(lane.stream, pass, from, to, pool_, lane.counter());
  RETURN_IF_ERROR(Checked(cudaMemcpyAsync(&count, lane.counter(), sizeof(count), cudaMemcpyDeviceToHost, lane.stream)));
  RETURN_IF_ERROR(lane.Finish());
  return count;
}

Status TwelveBitMemory::Write(Lane& lane, const uint16_t* from, const TwelveBitValues& to) {
  std::unique_lock alone(contents_mutex_, std::defer_lock);
  std::shared_lock shared(contents_mutex_, std::defer_lock);
  to.whole_blocks() ? shared.lock() : alone.lock();
  ASSIGN_OR_RETURN(const int64_t lacking, Pack(lane, PackPass::kFirst, from, to));
  if (lacking == 0) return OkStatus();
  if (shared) {
    shared.unlock();
    alone.lock();
  }
  RETURN_IF_ERROR(ReserveExtensions(lacking));
  return Pack(lane, PackPass::kExtend, from, to).status();
}

Status TwelveBitMemory::ReserveExtensions(int64_t count) {
  int32_t used = 0;
  RETURN_IF_ERROR(transfers_.Copy(View::Dense(pool_.used, DType::kI32, 1, 1), View::Dense(&used, DType::kI32, 1, 1)));
  const int64_t before = pool_.capacity / ExtensionPool::kEachChunk;
  const int64_t more = CeilDiv(used + count, ExtensionPool::kEachChunk) - before;
  if (more <= 0) return OkStatus();
  const int64_t bytes = more * int64_t{sizeof(ExtensionPool::Chunk)};
  const StatusOr<Buffer> memory = before + more <= kMostChunks ? weights_.Allocate(bytes) : StatusOr<Buffer>();
  if (!memory.ok()) {
    return absl::ResourceExhaustedError(absl::StrCat(
        "these weights have too many zeros or tiny values to fit in 12 bits each, and the GPU lacks ", BytesText(bytes),
        " for the rest; lower --gpu-memory-utilization, or pass --disable-weight-compression"));
  }
  std::vector<ExtensionPool::Chunk*> chunks(more);
  for (int64_t i = 0; i < more; ++i) chunks[i] = static_cast<ExtensionPool::Chunk*>(memory->get()) + i;
  const View table = View::Dense(chunk_table_.get(), DType::kI64, 1, kMostChunks);
  RETURN_IF_ERROR(transfers_.Copy(View::Dense(chunks.data(), DType::kI64, 1, more), table.Cols(before, more)));
  pool_memory_.push_back(*memory);
  extension_bytes_ += bytes;
  pool_.capacity += static_cast<int32_t>(more * ExtensionPool::kEachChunk);
  return OkStatus();
}

Status TwelveBitMemory::ForEachPiece(const View& from, const View& to, const PieceWork& work) {
  const TwelveBitValues all = Find(to).value();
  MOIETY_CHECK(all.runs == 1, "a 12-bit matrix is written in whole rows, or in one run");
  if (!Find(from) && KernelsCanUse(from))
    return OnLane([&](Lane& lane) { return work(lane, from.as<uint16_t>(), all); });
  return CutCopy(AsValues(from, from.dense()), AsValues(to, from.dense()), all.cols, [&](View source, View target) {
    return OnLane([&](Lane& lane) {
      const View buffer = lane.BufferLike(source);
      const std::optional<TwelveBitValues> packed = Find(source);
      RETURN_IF_ERROR(packed ? Read(lane, *packed, buffer.data) : transfers_.Copy(source, buffer));
      return work(lane, buffer.as<uint16_t>(), Find(target).value());
    });
  });
}

Status TwelveBitMemory::Transfer(const View& from, const View& to) {
  if (Find(to)) return ForEachPiece(from, to, std::bind_front(&TwelveBitMemory::Write, this));
  const TwelveBitValues all = Find(from).value();
  if (KernelsCanUse(to)) return OnLane([&](Lane& lane) { return Read(lane, all, to.data); });
  const bool flat = from.dense() && to.dense();
  return CutCopy(AsValues(from, flat), AsValues(to, flat), all.cols, [&](View source, View target) {
    return OnLane([&](Lane& lane) {
      const View buffer = lane.BufferLike(source);
      RETURN_IF_ERROR(Read(lane, Find(source).value(), buffer.data));
      return transfers_.Copy(buffer, target);
    });
  });
}

cudaError_t TwelveBitMemory::QueueCopy(const View& from, const View& to, cudaStream_t stream) {
  MOIETY_CHECK(!Find(from) && KernelsCanUse(from) && to.dense(),
               "a queued copy to 12 bits must be of dense device memory");
  auto* const counter = static_cast<int32_t*>(queue_counter_.get());
  const std::shared_lock lock(contents_mutex_);
  cudaMemsetAsync(counter, 0, sizeof(*counter), stream);
  for (const PackPass pass : {PackPass::kFirst, PackPass::kExtend}) {
    PackTwelveBits(stream, pass, from.as<uint16_t>(), Find(to).value(), pool_, counter);
  }
  return cudaGetLastError();
}

StatusOr<int64_t> TwelveBitMemory::MakeRoom(std::span<const PlannedCopy> copies, int64_t promised) {
  std::atomic<int64_t> lacking = promised / kExtensionBytes;
  const auto count = [&](Lane& lane, const uint16_t* from, const TwelveBitValues& to) -> Status {
    const std::shared_lock lock(contents_mutex_);
    ASSIGN_OR_RETURN(const int64_t blocks, Pack(lane, PackPass::kCount, from, to));
    lacking += blocks + SharedBlocks(to);
    return OkStatus();
  };
  RETURN_IF_ERROR(ParallelFor(std::ssize(copies), {kLanes / 2}, [&](int, int64_t i) {
    cudaSetDevice(gpu_);
    const PlannedCopy& copy = copies[i];
    const std::optional<TwelveBitValues> to = Find(copy.to);
    if (!to) return OkStatus();
    if (copy.from) return ForEachPiece(copy.from, copy.to, count);
    lacking += CeilDiv(to->length, int64_t{kTwelveBitRows} * kTwelveBitCols) + SharedBlocks(*to);
    return OkStatus();
  }));
  if (lacking == 0) return 0;
  const std::lock_guard lock(contents_mutex_);
  RETURN_IF_ERROR(ReserveExtensions(lacking));
  return lacking * kExtensionBytes;
}

}  // namespace moiety::cuda
