// Each call borrows a Lane, which is a CUDA stream with two pinned "bounce" buffers. Device and pinned memory are
// copied directly. Ordinary host memory passes through the bounce buffers in pieces of 2 MiB.
#include "kernels/cuda/transfer.h"

#include <algorithm>
#include <array>
#include <cstring>

#include "kernels/cuda/virtual_memory.h"

namespace moiety::cuda {
namespace {

constexpr int64_t kBounceBytes = int64_t{2} << 20;

Status Checked(cudaError_t result) { return CudaStatus(result, "copying to or from the GPU"); }

cudaMemoryType KindOf(const void* pointer) {
  cudaPointerAttributes attributes = {};
  cudaPointerGetAttributes(&attributes, pointer);
  return attributes.type;
}

void CopyOnHost(const View& from, const View& to) {
  const int64_t size = SizeOf(from.dtype);
  for (int64_t row = 0; row < from.rows; ++row) {
    std::memcpy(to.as<char>() + row * to.stride * size, from.as<char>() + row * from.stride * size, from.cols * size);
  }
}

// Cuts a matrix into pieces that fit a bounce buffer: several whole rows, or a part of one.
class Pieces {
 public:
  explicit Pieces(const View& view)
      : cols_(std::min(view.cols, kBounceBytes / SizeOf(view.dtype))),
        rows_(kBounceBytes / (cols_ * SizeOf(view.dtype))),
        across_(CeilDiv(view.cols, cols_)),
        count_(across_ * CeilDiv(view.rows, rows_)) {}

  int64_t count() const { return count_; }
  View Of(const View& view, int64_t index) const {
    const int64_t row = index / across_ * rows_;
    const int64_t col = index % across_ * cols_;
    return view.Rows(row, std::min(rows_, view.rows - row)).Cols(col, std::min(cols_, view.cols - col));
  }

 private:
  int64_t cols_;
  int64_t rows_;
  int64_t across_;
  int64_t count_;
};

}  // namespace

cudaError_t CopyAsync(const View& from, const View& to, cudaStream_t stream) {
  if (from.dense() && to.dense()) return cudaMemcpyAsync(to.data, from.data, from.bytes(), cudaMemcpyDefault, stream);
  const int64_t size = SizeOf(from.dtype);
  return cudaMemcpy2DAsync(to.data, to.stride * size, from.data, from.stride * size, from.cols * size, from.rows,
                           cudaMemcpyDefault, stream);
}

// A stream and two pinned buffers: the host fills or drains one while the GPU copies the other.
class Transfers::Lane {
 public:
  Lane() = default;
  Lane(const Lane&) = delete;
  Lane& operator=(const Lane&) = delete;
  ~Lane() {
    if (bounce_ != nullptr) cudaFreeHost(bounce_);
    for (cudaEvent_t event : copied_) {
      if (event != nullptr) cudaEventDestroy(event);
    }
    if (stream_ != nullptr) cudaStreamDestroy(stream_);
  }

  Status Open() {
    RETURN_IF_ERROR(Checked(cudaStreamCreateWithFlags(&stream_, cudaStreamNonBlocking)));
    for (cudaEvent_t& event : copied_) {
      RETURN_IF_ERROR(Checked(cudaEventCreateWithFlags(&event, cudaEventDisableTiming)));
    }
    return Checked(cudaMallocHost(&bounce_, 2 * kBounceBytes));
  }

  cudaStream_t stream() const { return stream_; }

  Status Upload(const View& from, const View& to) {
    const Pieces pieces(from);
    for (int64_t i = 0; i < pieces.count(); ++i) {
      const View piece = pieces.Of(from, i);
      if (i >= 2) RETURN_IF_ERROR(Checked(cudaEventSynchronize(copied_[i % 2])));
      CopyOnHost(piece, Bounce(piece, i));
      RETURN_IF_ERROR(Queue(Bounce(piece, i), pieces.Of(to, i), i));
    }
    return OkStatus();
  }

  Status Download(const View& from, const View& to) {
    const Pieces pieces(from);
    for (int64_t i = 0; i <= pieces.count(); ++i) {
      if (i < pieces.count()) RETURN_IF_ERROR(Queue(pieces.Of(from, i), Bounce(pieces.Of(from, i), i), i));
      if (i == 0) continue;
      const View piece = pieces.Of(to, i - 1);
      RETURN_IF_ERROR(Checked(cudaEventSynchronize(copied_[(i - 1) % 2])));
      CopyOnHost(Bounce(piece, i - 1), piece);
    }
    return OkStatus();
  }

 private:
  View Bounce(const View& piece, int64_t index) const {
    return View::Dense(static_cast<char*>(bounce_) + index % 2 * kBounceBytes, piece.dtype, piece.rows, piece.cols);
  }

  Status Queue(const View& from, const View& to, int64_t index) {
    RETURN_IF_ERROR(Checked(CopyAsync(from, to, stream_)));
    return Checked(cudaEventRecord(copied_[index % 2], stream_));
  }

  cudaStream_t stream_ = nullptr;
  std::array<cudaEvent_t, 2> copied_ = {};
  void* bounce_ = nullptr;
};

Transfers::Transfers() = default;
Transfers::~Transfers() = default;

template <typename Work>
Status Transfers::OnLane(const Work& work) {
  std::unique_ptr<Lane> lane;
  if (const std::lock_guard lock(mutex_); !idle_.empty()) {
    lane = std::move(idle_.back());
    idle_.pop_back();
  }
  if (lane == nullptr) {
    lane = std::make_unique<Lane>();
    RETURN_IF_ERROR(lane->Open());
  }
  Status status = work(*lane);
  status.Update(Checked(cudaStreamSynchronize(lane->stream())));
  const std::lock_guard lock(mutex_);
  idle_.push_back(std::move(lane));
  return status;
}

Status Transfers::Copy(const View& from, const View& to) {
  if (from.elements() == 0) return OkStatus();
  if (from.rows > 1 && from.dense() && to.dense()) {
    return Copy(from.Shaped(1, from.elements()), to.Shaped(1, to.elements()));
  }
  const cudaMemoryType source = KindOf(from.data);
  const cudaMemoryType target = KindOf(to.data);
  if (source != cudaMemoryTypeDevice && target != cudaMemoryTypeDevice) {
    CopyOnHost(from, to);
    return OkStatus();
  }
  return OnLane([&](Lane& lane) {
    if (source == cudaMemoryTypeUnregistered) return lane.Upload(from, to);
    if (target == cudaMemoryTypeUnregistered) return lane.Download(from, to);
    return Checked(CopyAsync(from, to, lane.stream()));
  });
}

Status Transfers::Zero(void* data, int64_t bytes) {
  return OnLane(
      [&](Lane& lane) { return CudaStatus(cudaMemsetAsync(data, 0, bytes, lane.stream()), "clearing GPU memory"); });
}

}  // namespace moiety::cuda
