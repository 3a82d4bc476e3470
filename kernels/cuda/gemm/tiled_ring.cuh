// What the loading and the multiplying warps of the tiled product share: a ring of stages in shared memory.
//
// Weights are wgmma's 64-row operand and tokens its narrow one, so a few tokens waste little. A piece of work is one
// tile of rows times one tile of outputs. Its stages are: the base product; then, if the product has adapters, further
// inputs (columns of B, against shrunk vectors that are zero for other adapters' rows) and an empty stage.
// Those further inputs are BF16 whatever the base product's operands are.
#pragma once

#include <algorithm>

#include "kernels/cuda/gemm/hopper.cuh"
#include "kernels/cuda/gemm/product.cuh"

namespace moiety::cuda {

inline constexpr int kMostStages = 12;

// What the base product multiplies. Whatever is not named is BF16.
enum class Operands { kPlain, kFp8Weights, kMxfp4Weights, kFp8Both };

template <Operands kBaseOperands, int kWarpgroupCount, int kRowCount, int kTilesPerStage>
struct TileShape {
  static constexpr Operands kOperands = kBaseOperands;
  static constexpr bool kPacked = kOperands != Operands::kPlain;
  static constexpr bool kMxfp4 = kOperands == Operands::kMxfp4Weights;
  static constexpr bool kFp8Tokens = kOperands == Operands::kFp8Both;
  static constexpr int kWarpgroups = kWarpgroupCount;  // That multiply. One more loads.
  static constexpr int kThreads = (kWarpgroups + 1) * kWarpgroupSize;
  static constexpr int kWeightRows = 64 * kWarpgroups;
  static constexpr int kRows = kRowCount;
  static constexpr int kDepth = kTilesPerStage;  // A stage has its weight tiles, then that many token tiles.
  static constexpr int kStageInputs = kDepth * (kFp8Tokens ? 2 * kTileInputs : kTileInputs);
  static constexpr int kWeightTiles = kPacked ? 1 : kDepth;
  // A row of a base stage's weight tile. Rows of 64 bytes are swizzled in pairs.
  static constexpr int kCodeRowBytes = kMxfp4 ? kStageInputs / 2 : kTileRowBytes;
  static_assert(!kPacked || kMxfp4 || kStageInputs == kFp8Group);
  // A stage's scales: for each weight row, then for each token.
  static constexpr int kScaleRowBytes = kMxfp4 ? kStageInputs / kMxfp4Group : kPacked ? sizeof(float) : 0;
  static constexpr int kTokenScaleOffset = kWeightRows * kScaleRowBytes;
  static constexpr int kScaleBytes = kTokenScaleOffset + (kFp8Tokens ? kRows * sizeof(float) : 0);
  static constexpr int kWeightBytes = kWeightRows * kTileRowBytes;
  static constexpr int kTokenBytes = kRows * kTileRowBytes;
  static constexpr int kTokenOffset = kWeightTiles * kWeightBytes;
  static constexpr int kStageBytes = kTokenOffset + kDepth * kTokenBytes;
  // Outputs pass through a tile for each warpgroup.
  static constexpr int kStagingRows = std::min(kRows, kPacked ? 64 : 128);
  static constexpr int kStagingBytes = kStagingRows * kTileRowBytes;
};

struct TensorMaps {
  CUtensorMap weight;
  CUtensorMap tokens;
};

struct Tiling {
  int stages;
  int output_tiles;
  int tile_outputs;
  int base_stages;  // In a piece of work.
  int token_box;    // Rows in a box of the tokens' tensor map; 0 if the tokens are gathered.
  bool read_once;   // The weights.
  bool y_aligned;
};

// Comes with a stage. A base stage's note names the work, and no rows end the kernel. An adapter stage's has only
// `count`: its inputs / 16.
struct Note {
  int first_row;
  int count;
  int first_output;
  int expert;
};

template <typename Shape>
struct Control {
  Barrier full[kMostStages];
  Barrier empty[kMostStages];
  Note notes[kMostStages];
  // The rest is the loading warps' own, and describes the rows of their current work.
  int next_work;
  int x_starts[Shape::kRows];  // In units of 16 bytes. Complemented where an adapter replaces the weight.
  int routes[Shape::kRows];
  int16_t slots[Shape::kRows];
};

// A thread's place in the ring. Shared memory holds the stages, then the staging tiles, the stages' scales, and
// Control.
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

  __device__ void WaitUntilFull() const { full().Wait(parity_); }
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

}  // namespace moiety::cuda
