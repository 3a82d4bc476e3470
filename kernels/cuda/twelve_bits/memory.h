// The 12-bit matrices of one GPU, and their pool of extensions.
//
// To its user such a matrix is plain BF16, at addresses that are reserved but never mapped. So code that takes it for
// ordinary memory faults, and cannot misread it. Find translates those addresses for the kernels that know the
// encoding.
#pragma once

#include <atomic>
#include <condition_variable>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <shared_mutex>
#include <span>
#include <vector>

#include "kernels/cuda/arena.h"
#include "kernels/cuda/twelve_bits/convert.h"

namespace moiety::cuda {

// Any thread may call, once it has made this GPU its current one. No call waits for the device's queue.
class TwelveBitMemory {
 public:
  // Blocks and extensions come from `weights`, so they sleep with the other weights.
  TwelveBitMemory(int gpu, Arena& weights, Transfers& transfers);
  ~TwelveBitMemory();

  StatusOr<Buffer> Allocate(int64_t rows, int64_t cols);
  // Empty if the view is of other memory.
  std::optional<TwelveBitValues> Find(const View& view) const;

  // Device::Transfer where either side is a 12-bit matrix.
  Status Transfer(const View& from, const View& to);
  // Device::Copy to a 12-bit matrix.
  cudaError_t QueueCopy(const View& from, const View& to, cudaStream_t stream);
  // Device::MakeRoom.
  StatusOr<int64_t> MakeRoom(std::span<const PlannedCopy> copies, int64_t promised);
  // The size of the pool of extensions.
  int64_t extension_bytes() const { return extension_bytes_; }

 private:
  struct Matrix {
    char* blocks;
    int64_t cols;
    int64_t bytes;  // As BF16.
  };
  struct Lane;
  // Gets a piece of a copy's source as dense device memory, and the values that it is meant for.
  using PieceWork = std::function<Status(Lane& lane, const uint16_t* from, const TwelveBitValues& to)>;

  Status Open();
  // Lends `work` one of the lanes.
  Status OnLane(const std::function<Status(Lane&)>& work);
  Status ForEachPiece(const View& from, const View& to, const PieceWork& work);
  Status Read(Lane& lane, const TwelveBitValues& from, void* to);
  Status Write(Lane& lane, const uint16_t* from, const TwelveBitValues& to);
  // Returns the pass's count. The caller holds contents_mutex_.
  StatusOr<int64_t> Pack(Lane& lane, PackPass pass, const uint16_t* from, const TwelveBitValues& to);
  // Grows the pool until `count` extensions are free. The caller holds contents_mutex_ alone.
  Status ReserveExtensions(int64_t count);

  int gpu_;
  Arena& weights_;
  Transfers& transfers_;

  mutable std::mutex mutex_;  // Guards the next two.
  std::map<const char*, Matrix> matrices_;
  std::vector<std::unique_ptr<Lane>> idle_lanes_;
  std::condition_variable lane_returned_;

  // Held alone to take extensions, and to write parts of blocks, which another thread may be completing. Reads, and
  // writes that only return extensions, share it.
  std::shared_mutex contents_mutex_;
  ExtensionPool pool_;
  Buffer chunk_table_;
  Buffer queue_counter_;
  std::vector<Buffer> pool_memory_;  // The count of used extensions, then the chunks.
  std::atomic<int64_t> extension_bytes_ = 0;
};

}  // namespace moiety::cuda
