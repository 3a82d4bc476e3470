// The design of the tiled product (tiled_launch.cuh), and the shared memory through which its warps communicate.
//
// The kernel computes y = x W^T, plus bias and adapters, for a dense matrix or for rows sorted by expert. A "piece" of
// work is one tile of rows (16 to 256 tokens of one expert) times one tile of 64 or 128 weight rows. Blocks are
// persistent: each does one piece after another. The weights are the 64-row operand of Hopper's wgmma instruction and
// the tokens are its operand of variable width, so a small batch wastes little.
//
// In a block, one warpgroup (128 threads) loads (tiled_load.cuh), and one or two multiply (tiled_multiply.cuh). Between
// them is a ring buffer of "stages". A stage holds the weights and the tokens for a slice of the input dimension. The
// loader waits until a stage is empty and fills it; the multipliers wait until it is full, add its product to the sums
// in their registers, and mark it empty.
//
// The stages of one piece are, in order:
// 1. The base stages, which cover the input dimension of W.
// 2. If the product has adapters, stages for each adapter that the tile's rows use. These extend the input dimension:
//    in place of weights they hold columns of the adapter's B, and in place of tokens its shrunk vectors (scale * A x),
//    with zeros for the rows of other adapters. They are BF16 whatever the base weights are.
// 3. If the product has adapters, one stage with no data, which ends the piece.
//
// With 256 rows and 12-bit weights, the weights travel one stage before their tokens, so that they can be unpacked
// during the previous product without holding two stages. The first base stage then has only weights, and one more at
// the end has only tokens.
//
// A dense product with few tiles would leave most multiprocessors idle, so its base stages may be split among several
// pieces. The first of them has the adapters. Each saves its sums, and the last to finish adds them up in order.
#pragma once

#include <algorithm>

#include "kernels/cuda/gemm/hopper.cuh"
#include "kernels/cuda/gemm/product.cuh"
#include "kernels/cuda/twelve_bits/block.cuh"

namespace moiety::cuda::inline MOIETY_TIER {

inline constexpr int kMostStages = 12;

// The formats of the base product's operands. An operand that is not named is BF16.
enum class Operands { kPlain, kTwelveBitWeights, kFp8Weights, kMxfp4Weights, kInt4Weights, kFp8Both };

// The compile-time sizes of one variant of the kernel. A "tile" in shared memory has rows of kTileRowBytes, which is
// kTileInputs BF16 values.
template <Operands kBaseOperands, int kWarpgroupCount, int kRowCount, int kTilesPerStage>
struct TileShape {
  static constexpr Operands kOperands = kBaseOperands;
  static constexpr bool kPlain = kOperands == Operands::kPlain;
  static constexpr bool kTwelveBits = kOperands == Operands::kTwelveBitWeights;
  static constexpr bool kPacked = !kPlain && !kTwelveBits;
  static constexpr bool kInt4 = kOperands == Operands::kInt4Weights;
  static constexpr bool kFourBits = kInt4 || kOperands == Operands::kMxfp4Weights;
  static constexpr bool kFp8Tokens = kOperands == Operands::kFp8Both;
  static constexpr int kWarpgroups = kWarpgroupCount;  // Warpgroups that multiply. One more loads.
  static constexpr int kThreads = (kWarpgroups + 1) * kWarpgroupSize;
  static constexpr int kWeightRows = 64 * kWarpgroups;
  static constexpr int kRows = kRowCount;
  static constexpr int kDepth = kTilesPerStage;  // Token tiles in a stage. They follow its kWeightTiles weight tiles.
  static constexpr int kStageInputs = kDepth * (kFp8Tokens ? 2 * kTileInputs : kTileInputs);
  static constexpr int kWeightTiles = kPlain ? kDepth : 1;
  // The bytes that one TMA copy takes from each weight row or, with 12-bit weights, from each block.
  static constexpr int kCodeRowBytes = kPlain        ? kTileRowBytes
                                       : kTwelveBits ? kDepth * kHalfBytes + int{sizeof(BlockHeader)}
                                       : kFourBits   ? kStageInputs / 2
                                                     : kStageInputs;
  static constexpr int kBoxBytes = kWeightRows / (kTwelveBits ? kTwelveBitRows : 1) * kCodeRowBytes;
  // With quantised operands a stage also has scales: first those of each weight row, then one for each FP8 token. They
  // are for at least 128 inputs, so two short stages have the same.
  static constexpr int kScaledInputs = std::max(kStageInputs, kFp8Group);
  static_assert(kPlain || kFourBits || kScaledInputs == kFp8Group);
  static constexpr int kNibbleScaleBytes = kInt4 ? sizeof(Bf16) : 1;
  static constexpr int kScaleRowBytes = kFourBits ? kScaledInputs / kMxfp4Group * kNibbleScaleBytes
                                        : kPacked ? sizeof(float)
                                                  : 0;
  static constexpr int kTokenScaleOffset = kWeightRows * kScaleRowBytes;
  static constexpr int kScaleBytes = kTokenScaleOffset + (kFp8Tokens ? kRows * sizeof(float) : 0);
  static constexpr int kWeightBytes = kWeightRows * kTileRowBytes;
  static constexpr int kTokenBytes = kRows * kTileRowBytes;
  static constexpr int kTokenOffset = std::max<int>(kWeightTiles * kWeightBytes, RoundUp(kBoxBytes, 1024));
  static constexpr int kStageBytes = kTokenOffset + kDepth * kTokenBytes;
  // Each multiplying warpgroup has a staging tile, in which it transposes its outputs before storing them.
  static constexpr int kStagingRows = std::min(kRows, kPacked ? 64 : 128);
  static constexpr int kStagingBytes = kStagingRows * kTileRowBytes;
  // Whether the loading warps give some of their registers to the multiplying ones.
  static constexpr bool kLendsRegisters = kRows == kHugeTileRows && !kPlain;
  static constexpr bool kWeightsLead = kTwelveBits && kRows == kHugeTileRows;  // By one stage.
  static constexpr bool kCanSplit = kRows <= kLargeTileRows;
};

// Descriptors for the Tensor Memory Accelerator (TMA), which copies a "box" of a matrix into shared memory.
struct TensorMaps {
  CUtensorMap weight;
  CUtensorMap tokens;
};

// The sizes that the host chooses for one launch.
struct Tiling {
  int stages;  // Stages in the ring.
  // The columns of y are cut into `output_tiles` tiles of `tile_outputs` each.
  int output_tiles;
  int tile_outputs;
  int base_stages;  // Base stages that cover all inputs.
  int splits;
  int split_stages;  // Base stages in one piece of work. The last split may have fewer.
  // With several splits: each piece's sums, and for each tile and multiplying warpgroup a count of the finished splits.
  float4* split_sums;
  int32_t* split_counts;
  int band;        // See Loader::Select.
  int token_box;   // Rows in one TMA copy of tokens, or 0 if threads gather the tokens row by row.
  bool read_once;  // Each weight is expected to be read only once, so L2 should evict the weights first.
  bool y_aligned;  // y is BF16 and can be stored 16 bytes at a time.

  // The base stages of the piece with number `work` are those from FirstStage to before EndStage.
  __device__ int FirstStage(int work) const { return splits > 1 ? work % splits * split_stages : 0; }
  __device__ int EndStage(int work) const { return min(FirstStage(work) + split_stages, base_stages); }
};

// The loader's message to the multipliers, one for each stage. Its meaning depends on the kind of stage:
// - In a base stage it describes the piece: `count` rows from `first_row`, the first output column, the expert, and
//   the piece's number. A `count` of 0 where a piece would start means that there is no more work.
// - In an adapter stage only `count` is set, to the number of wgmma steps, of 16 inputs each. 0 ends the piece.
struct Note {
  int first_row;
  int count;
  int first_output;
  int expert;
  int work;
};

// The barriers and notes of the ring's stages, in shared memory.
template <typename Shape>
struct Control {
  Barrier full[kMostStages];
  Barrier empty[kMostStages];
  Note notes[kMostStages];
  int last_split[Shape::kWarpgroups];  // Whether that warpgroup was the last to finish a split of its tile.
  // Only the loading warps use the rest: the number of their next piece, and three lists about the rows of the current
  // one.
  int next_work;
  // Where each row's input starts in x, in units of 16 bytes. If the row's adapter replaces the whole weight, this is
  // stored as ~start, which is negative and makes the base stages load zeros for the row.
  int x_starts[Shape::kRows];
  int routes[Shape::kRows];
  int16_t slots[Shape::kRows];  // Each row's adapter slot, or -1.
};

// One thread's cursor into the ring: its current stage, and the parity of its lap, which the barriers need. Shared
// memory holds, in order, the stages, the staging tiles, the stages' scales, and Control.
template <typename Shape>
class Ring {
 public:
  __host__ __device__ static constexpr int ControlOffset(int stages) {
    return stages * (Shape::kStageBytes + Shape::kScaleBytes) + Shape::kWarpgroups * Shape::kStagingBytes;
  }
  static constexpr int Bytes(int stages) { return ControlOffset(stages) + sizeof(Control<Shape>); }

  __device__ Ring(char* shared, int stages)
      : control(*reinterpret_cast<Control<Shape>*>(shared + ControlOffset(stages))), shared_(shared), stages_(stages) {}

  __device__ char* staging(int warpgroup) const {
    return shared_ + stages_ * Shape::kStageBytes + warpgroup * Shape::kStagingBytes;
  }
  __device__ char* stage() const { return shared_ + index_ * Shape::kStageBytes; }
  __device__ char* scales() const { return staging(Shape::kWarpgroups) + index_ * Shape::kScaleBytes; }
  __device__ uint32_t weights() const { return SharedAddress(stage()); }
  __device__ uint32_t tokens() const { return weights() + Shape::kTokenOffset; }
  __device__ Note& note() const { return control.notes[index_]; }
  __device__ Barrier& full() const { return control.full[index_]; }
  __device__ Barrier& empty() const { return control.empty[index_]; }

  __device__ void WaitUntilFull() const {
    if constexpr (Shape::kLendsRegisters) {
      full().WaitUnbounded(parity_);
    } else {
      full().Wait(parity_);
    }
  }
  __device__ void WaitUntilEmpty() const { empty().Wait(parity_ ^ 1); }
  __device__ void Advance() {
    if (++index_ < stages_) return;
    index_ = 0;
    parity_ ^= 1;
  }

  Control<Shape>& control;

 private:
  char* shared_;
  int stages_;
  int index_ = 0;
  uint32_t parity_ = 0;
};

}  // namespace moiety::cuda::inline MOIETY_TIER
