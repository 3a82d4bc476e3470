// The loading warps of the narrow product. narrow.cu describes the design.
#pragma once

#include "kernels/cuda/common/cache_hints.cuh"
#include "kernels/cuda/sm90/narrow_shape.cuh"

namespace moiety::cuda::sm90 {

// A warp that does all the loading needs 1,400 cycles for a stage, which is too slow. So each warp of the loading
// warpgroup has one job.
template <typename Shape>
class NarrowLoader {
 public:
  __device__ NarrowLoader(const Product& p, const NarrowTiling& tiling, const Ring<Shape>& ring)
      : p_(p), tiling_(tiling), ring_(ring), next_(BoardOf(ring).next) {}

  // Finds each piece while the other warps load the one before.
  __device__ __forceinline__ void ChoosePieces() {
    const int pieces = TileCount(p_.rows) * tiling_.output_tiles;
    for (int work = blockIdx.x;;) {
      // This load need not wait for the count of tiles.
      RowTile tile = TileAt(p_.rows, min(work / tiling_.output_tiles, p_.rows.max_tiles - 1));
      if (work >= pieces) tile.count = 0;
      const int first_output = work % tiling_.output_tiles * tiling_.tile_outputs;
      if (lane_ == 0) next_ = {tile.first, tile.count, first_output, tile.expert, work};
      __syncwarp();
      TakeNext();
      WaitForInputs();
      if (tile.count == 0) return;
      work = gridDim.x + FromLane(0, lane_ == 0 ? atomicAdd(p_.next_work, 1) : 0);
    }
  }

  // Also writes the Note of each piece's first stage, which tells the multiplying warps what the piece is.
  __device__ __forceinline__ void LoadWeights(const CUtensorMap& map) {
    const uint64_t policy = EvictFirst();
    while (true) {
      const Note piece = TakeNext();
      const int row = p_.gated ? 0 : piece.first_output;
      const int group = p_.gated ? piece.first_output / 8 : 0;
      ring_.WaitUntilEmpty();
      if (lane_ == 0) ring_.note() = piece;
      if (lane_ == 0 && piece.count == 0) ring_.full().Arrive();
      if (piece.count == 0) return;
      ForStages([&](int first_box, int boxes) {
        if (lane_ != 0) return;
        ring_.full().ArriveExpecting(boxes * Shape::kBoxBytes);
#pragma unroll
        for (int box = 0; box < Shape::kBoxes; ++box) {
          if (box > 0 && box >= boxes) break;
          CopyTensor(ring_.weights() + box * Shape::kBoxBytes, map,
                     {(first_box + box) * kTileRowBytes, row, 0, group, piece.expert}, ring_.full(), policy);
        }
      });
    }
  }

  __device__ __forceinline__ void LoadScales() {
    constexpr int kBytes = Shape::kRowScaleBytes;
    constexpr int kOwnRows = Shape::kWeightRows / kWarpSize;
    const int row_bytes = p_.in / kMxfp4Group * (kBytes / 8);
    for (Note piece; (piece = TakeNext()).count > 0;) {
      const char* scales[kOwnRows];
#pragma unroll
      for (int i = 0; i < kOwnRows; ++i) {
        const int row = i * kWarpSize + lane_;
        const int output = piece.first_output + (p_.gated ? row / 16 * 8 + row % 8 : row);
        scales[i] = ScalesAt(piece.expert, p_.gated ? row / 8 % 2 : 0, min(output, p_.out - 1));
      }
      ForStages([&](int first_box, int boxes) {
        const uint32_t to = SharedAddress(ring_.scales()) + lane_ * kBytes;
#pragma unroll
        for (int box = 0; box < Shape::kBoxes; ++box) {
          if (box > 0 && box >= boxes) break;
          const int first = (first_box + box) * kBytes;
#pragma unroll
          for (int i = 0; i < kOwnRows; ++i) {
            CopyAsyncFew<kBytes>(to + (box * Shape::kWeightRows + i * kWarpSize) * kBytes, scales[i] + first,
                                 Shape::kFp8 ? kBytes : min(kBytes, row_bytes - first));
          }
        }
        ring_.full().ArriveAfterCopies();
      });
    }
    EndCopies();
  }

  // Inputs past the end of a row become zeros.
  __device__ __forceinline__ void LoadTokens() {
    constexpr int kChunks = Shape::kStageInputs / 8;
    constexpr int kLanes = std::min(kChunks, kWarpSize);  // That copy one row.
    constexpr int kRowsAtOnce = kWarpSize / kLanes;
    constexpr int kCopies = Shape::kRows / kRowsAtOnce;
    const int own_row = lane_ / kLanes;
    const int own_chunk = lane_ % kLanes;
    for (Note piece; (piece = TakeNext()).count > 0;) {
      const int row = piece.first_row + min(lane_, piece.count - 1);
      const uint32_t start = (p_.x_sorted ? row : OriginOf(p_, row).token) * static_cast<uint32_t>(p_.x_stride / 8);
      uint32_t starts[kCopies];  // Of this thread's rows in x, in units of 16 bytes.
#pragma unroll
      for (int i = 0; i < kCopies; ++i) starts[i] = FromLane(i * kRowsAtOnce + own_row, start);
      WaitForInputs();
      ForStages([&](int first_box, int /*boxes*/) {
        const int first = first_box * Shape::kBoxInputs / 8 + own_chunk;
        const uint4* x = reinterpret_cast<const uint4*>(p_.x) + first;
        const uint32_t to = ring_.tokens() + own_row * Shape::kTokenBytes + 16 * own_chunk;
#pragma unroll
        for (int i = 0; i < kCopies; ++i) {
          if (i > 0 && i % 4 == 0 && i * kRowsAtOnce >= piece.count) break;
#pragma unroll
          for (int chunk = 0; chunk < kChunks; chunk += kLanes) {
            if (i * kRowsAtOnce + own_row >= piece.count) continue;
            CopyAsync16(to + i * kRowsAtOnce * Shape::kTokenBytes + 16 * chunk, x + starts[i] + chunk,
                        8 * (first + chunk) < p_.in);
          }
        }
        ring_.full().ArriveAfterCopies();
      });
    }
    EndCopies();
  }

 private:
  static constexpr int kBarrier = 1;

  // Returns the piece that ChoosePieces has found. All four loading warps must call.
  __device__ __forceinline__ Note TakeNext() const {
    SyncWarpgroup<kBarrier>();
    const Note piece = next_;
    SyncWarpgroup<kBarrier>();
    return piece;
  }

  // Calls fill(first box, boxes) for each stage of a piece, once that stage is empty.
  template <typename Fill>
  __device__ __forceinline__ void ForStages(Fill fill) {
#pragma unroll 1
    for (int box = 0; box < tiling_.boxes; box += Shape::kBoxes, ring_.Advance()) {
      // The ring first fills while earlier kernels run. Wait for them here, or the wait for a stage could time out.
      if (box == tiling_.stages * Shape::kBoxes) WaitForInputs();
      ring_.WaitUntilEmpty();
      fill(box, min(Shape::kBoxes, tiling_.boxes - box));
      __syncwarp();
    }
  }

  // Completes the stage whose note says that there is no more work.
  __device__ void EndCopies() const {
    ring_.WaitUntilEmpty();
    ring_.full().Arrive();
    asm volatile("cp.async.wait_all;" ::: "memory");
  }

  __device__ const char* ScalesAt(int expert, int half, int output) const {
    return ScalesOf(p_, int64_t{expert} * WeightRowsOf(p_) + half * p_.out + output);
  }

  const Product& p_;
  const NarrowTiling& tiling_;
  Ring<Shape> ring_;
  Note& next_;
  const int lane_ = threadIdx.x % kWarpSize;
};

}  // namespace moiety::cuda::sm90
