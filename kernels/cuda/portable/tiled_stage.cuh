// The design of the portable tier's tiled product (tiled.cu), and how it fills its stages. gemm/product.h defines the
// terms.
//
// A block of four warps computes one "piece": up to 128 rows of one tile, times 64 or 128 weight rows. All its threads
// copy with cp.async into a ring of stages, each of which has the weights and the tokens for a slice of the input
// dimension, and all of them multiply with mma.sync. A stage is laid out as on Hopper, so that the same code expands
// packed weights.
#pragma once

#include "kernels/cuda/common/cache_hints.cuh"
#include "kernels/cuda/common/gemm/tiled_expand.cuh"

namespace moiety::cuda::portable {

inline constexpr int kPieceThreads = 4 * kWarpSize;

// The compile-time sizes of one variant of the kernel. Each warp takes kTiles times 16 weight rows, and all the tokens.
template <Operands kBaseOperands, int kTiles, int kRowCount, int kTilesPerStage, int kStageCount>
struct PieceShape : TileShape<kBaseOperands, kTiles, kRowCount, kTilesPerStage> {
  using Base = TileShape<kBaseOperands, kTiles, kRowCount, kTilesPerStage>;
  static constexpr int kWarpTiles = kTiles;
  static constexpr int kStages = kStageCount;
  // A stage has its weights, then its tokens, then its scales.
  static constexpr int kTokensAt = RoundUp(Base::kWeightTiles * Base::kBoxBytes, kTileRowBytes);
  static constexpr int kScalesAt = kTokensAt + Base::kDepth * Base::kTokenBytes;
  static constexpr int kBytes = kScalesAt + RoundUp(Base::kScaleBytes, kTileRowBytes);
  // In the end the ring's memory holds the F32 sums, token by token. The padding avoids bank conflicts.
  static constexpr int kSumStride = Base::kWeightRows + 4;
  static constexpr int kRingBytes = std::max<int>(kStages * kBytes, Base::kRows* kSumStride * sizeof(float));
};

template <typename Shape>
struct PieceStage {
  char* bytes;

  __device__ char* stage() const { return bytes; }
  __device__ char* scales() const { return bytes + Shape::kScalesAt; }
  __device__ uint32_t weights() const { return SharedAddress(bytes); }
  __device__ uint32_t tokens() const { return weights() + Shape::kTokensAt; }
};

// A block's work.
template <typename Shape>
struct Piece {
  const Product& p;
  RowTile tile;
  int first_output;

  static constexpr int OutputsOf(const Product& p) { return p.gated ? Shape::kWeightRows / 2 : Shape::kWeightRows; }

  // Which row of the expert's weight is the piece's weight row `row`. A gated piece has gate rows and then their up
  // rows. Those past the last output repeat it.
  __device__ int WeightRow(int row) const {
    const bool up = p.gated && row >= Shape::kWeightRows / 2;
    return min(first_output + row - (up ? Shape::kWeightRows / 2 : 0), p.out - 1) + (up ? p.out : 0);
  }
  __device__ int64_t FirstExpertRow() const { return int64_t{tile.expert} * WeightRowsOf(p); }
};

// One thread's share of copying the weights of a stage, with their scales.
template <typename Shape>
class WeightCopier {
 public:
  __device__ __forceinline__ explicit WeightCopier(const Piece<Shape>& piece) : p_(piece.p) {
    // In units of 16 bytes. With 12-bit weights, a "row" here is a group of eight.
    const int row_size = (Shape::kTwelveBits ? TwelveBitBytes(kRowsAsOne, p_.in) : WeightRowBytes(p_)) / 16;
    weights_ = static_cast<const uint4*>(p_.weight) + piece.FirstExpertRow() / kRowsAsOne * row_size + OwnChunk();
#pragma unroll
    for (int i = 0; i < kCopies; ++i) starts_[i] = piece.WeightRow(OwnRow(i) * kRowsAsOne) / kRowsAsOne * row_size;
    if constexpr (Shape::kPacked) {
      scales_ = ScalesOf(p_, piece.FirstExpertRow() + piece.WeightRow(threadIdx.x % Shape::kWeightRows));
    }
  }

  __device__ __forceinline__ void Copy(int step, PieceStage<Shape> to) const {
    if constexpr (Shape::kTwelveBits) {
      CopyBlocks(step, to.weights());
    } else {
      CopyRows(step, to.weights());
    }
    if constexpr (Shape::kPacked) {
      constexpr int kBytes = Shape::kScaleRowBytes;
      const int first = step / (Shape::kScaledInputs / Shape::kStageInputs) * kBytes;
      const int count = Shape::kFourBits ? min(kBytes, p_.in / kMxfp4Group * Shape::kNibbleScaleBytes - first) : kBytes;
      if (threadIdx.x < Shape::kWeightRows) {
        CopyAsyncFew<kBytes>(SharedAddress(to.scales()) + threadIdx.x * kBytes, scales_ + first, count);
      }
    }
  }

 private:
  static constexpr int kRowsAsOne = Shape::kTwelveBits ? kTwelveBitRows : 1;
  static constexpr int kRowChunks = Shape::kWeightTiles * Shape::kCodeRowBytes / 16;
  static constexpr int kRowLanes = std::min(kRowChunks, kWarpSize);
  static constexpr int kRowsAtOnce = kPieceThreads / kRowLanes;
  static constexpr int kCopies = Shape::kWeightRows / kRowsAsOne / kRowsAtOnce;

  __device__ static int OwnChunk() { return threadIdx.x % kRowLanes; }
  __device__ static int OwnRow(int i) { return threadIdx.x / kRowLanes + i * kRowsAtOnce; }

  __device__ __forceinline__ void CopyRows(int step, uint32_t stage) const {
    constexpr int kTileChunks = Shape::kCodeRowBytes / 16;
    const bool valid = step * kRowChunks + OwnChunk() < WeightRowBytes(p_) / 16;
    const uint32_t to = InStage(stage, OwnChunk() / kTileChunks * Shape::kBoxBytes +
                                           CodeOffset<Shape::kCodeRowBytes>(OwnRow(0), OwnChunk() % kTileChunks));
#pragma unroll
    for (int i = 0; i < kCopies; ++i) {
      CopyChunk(to + i * kRowsAtOnce * Shape::kCodeRowBytes, weights_ + starts_[i] + step * kRowChunks, valid);
    }
  }

  // A copy of only a block's second half begins at its header. Blocks do not start on lines of 128 bytes, so the lanes
  // are shifted, which makes each of a warp's requests whole lines.
  __device__ __forceinline__ void CopyBlocks(int step, uint32_t stage) const {
    constexpr int kLineChunks = 8;
    const int half = step * Shape::kDepth;
    const int first = (half / 2 * kTwelveBitBlockBytes + half % 2 * kHalfBytes) / 16;
#pragma unroll
    for (int i = 0; i < kCopies; ++i) {
      const uint4* from = weights_ + (starts_[i] + first);
      const int shift = static_cast<uint32_t>(reinterpret_cast<uintptr_t>(from - OwnChunk())) / 16 % kLineChunks;
      const int own = OwnChunk() - shift;
      const uint32_t to =
          InStage(stage, OwnRow(i) * Shape::kCodeRowBytes + (own + kLineChunks) * 16) - kLineChunks * 16;
#pragma unroll
      for (int begin = 0; begin < kRowChunks + kLineChunks - 1; begin += kWarpSize) {
        if ((begin == 0 && own < 0) || (begin + kWarpSize > kRowChunks && begin + own >= kRowChunks)) continue;
        CopyChunk(to + begin * 16, from - shift + begin);
      }
    }
  }

  // Together with a cache hint, ptxas 13.0 turns an address that is a sum with a warp-uniform term into an illegal
  // instruction. The maximum changes nothing, but hides the sum.
  __device__ __forceinline__ static uint32_t InStage(uint32_t stage, uint32_t offset) {
    return max(stage + offset, stage);
  }

  // Small pieces stream their weights once, so L2 should evict those first.
  __device__ __forceinline__ static void CopyChunk(uint32_t to, const uint4* from, bool valid = true) {
    CopyOnce<Shape::kRows <= kSmallTileRows>(to, from, valid);
  }

  const Product& p_;
  const uint4* weights_;
  int starts_[kCopies];
  const char* scales_ = nullptr;
};

// The same for the tokens, which it gathers from wherever they lie in x. A stage's rows past the piece's count keep old
// data, which only affects sums that are never stored.
template <typename Shape>
class TokenCopier {
 public:
  __device__ __forceinline__ explicit TokenCopier(const Piece<Shape>& piece) : p_(piece.p) {
    const auto x_row = [&](int row) {
      return row < piece.tile.count ? OriginOf(p_, piece.tile.first + row).x_row : -1;
    };
#pragma unroll
    for (int i = 0; i < kCopies; ++i) rows_[i] = x_row(OwnRow(i));
    if constexpr (Shape::kFp8Tokens) scaled_row_ = x_row(threadIdx.x);
  }

  __device__ __forceinline__ void Copy(int step, PieceStage<Shape> stage) const {
    const int chunk = threadIdx.x % kRowChunks;
    const int column = (step * kRowChunks + chunk) * 8;
    const uint32_t to = stage.tokens() + chunk / 8 * Shape::kTokenBytes;
    const auto* x = reinterpret_cast<const uint4*>(p_.x + column);
#pragma unroll
    for (int i = 0; i < kCopies; ++i) {
      if (rows_[i] < 0) continue;
      CopyAsync16(to + Swizzled(OwnRow(i), chunk % 8), x + int64_t{rows_[i]} * static_cast<int>(p_.x_stride / 8),
                  column < TokenColumns(p_));
    }
    if (Shape::kFp8Tokens && scaled_row_ >= 0) {
      CopyAsyncFew<4>(SharedAddress(stage.scales()) + Shape::kTokenScaleOffset + 4 * threadIdx.x,
                      p_.x_scales + scaled_row_ * CeilDiv(p_.in, kFp8Group) + step, 4);
    }
  }

 private:
  static constexpr int kRowChunks = 8 * Shape::kDepth;
  static constexpr int kRowsAtOnce = kPieceThreads / kRowChunks;
  static constexpr int kCopies = Shape::kRows / kRowsAtOnce;

  __device__ static int OwnRow(int i) { return threadIdx.x / kRowChunks + i * kRowsAtOnce; }

  const Product& p_;
  int rows_[kCopies];    // Of x, or -1.
  int scaled_row_ = -1;  // The row of x whose FP8 scales this thread copies.
};

}  // namespace moiety::cuda::portable
