// The loading warpgroup of the tiled product. Weights, and tokens that lie in order, come by tensor map; other
// tokens, scales and adapter factors are gathered by the threads. A stage is full after an arrival from each thread and
// one more with the note.
#pragma once

#include "kernels/cuda/gemm/tiled_ring.cuh"

namespace moiety::cuda {

inline constexpr int kFullArrivals = kWarpgroupSize + 1;

template <typename Shape>
class Loader {
 public:
  __device__ Loader(const TensorMaps& maps, const Product& p, const Tiling& tiling, const Ring<Shape>& ring)
      : maps_(maps), p_(p), tiling_(tiling), ring_(ring), control_(ring.control) {}

  __device__ void Run() {
    const int tiles = TileCount(p_.rows);
    const int total = tiles * tiling_.output_tiles;
    int work = blockIdx.x;
    int ahead = 0;
    if (work < total) {
      piece_ = Select(work, tiles);
      ahead = LoadWeightsAhead();
    }
    if (!p_.x_ready) WaitForInputs();
    const bool adapted = p_.adapters.table != nullptr;
    while (work < total) {
      int next = work + gridDim.x;
      if (thread_ == 0 && p_.next_work != nullptr) next = gridDim.x + atomicAdd(p_.next_work, 1);
      int slots[kOwnRows];
      if (tiling_.token_box == 0 || adapted) ListRows(slots);
      if constexpr (Shape::kPacked) FindScales();
      // Gathering needs the list of rows. And next_work needs some barrier between its readers and its next writer.
      if (tiling_.token_box == 0 || !adapted) SyncWarpgroup<kBarrier>();
      if (tiling_.token_box > 0) {
        CopyBase(ahead);
      } else {
        GatherBase(ahead);
      }
      ahead = 0;
      if (thread_ == 0) control_.next_work = next;
      if (adapted) ListSlots(slots);
      SyncWarpgroup<kBarrier>();
      work = control_.next_work;
      const Piece upcoming = work < total ? Select(work, tiles) : Piece{};
      if (adapted) {
        LoadAdapters();
        SyncWarpgroup<kBarrier>();
      }
      piece_ = upcoming;
    }
    WaitForInputs();
    SendEmptyStage();
    asm volatile("cp.async.wait_all;" ::: "memory");
  }

 private:
  static constexpr int kBarrier = 1;
  static constexpr int kBand = 8;
  static constexpr int kOwnRows = (Shape::kRows + kWarpgroupSize - 1) / kWarpgroupSize;
  static constexpr int kRowsAtOnce = kWarpgroupSize / 8;
  static constexpr unsigned kNoSlot = UINT32_MAX;

  struct Piece {
    RowTile tile;
    int first_output = 0;
  };

  // Further inputs of the product for one adapter's rows: `matrix` against `x`.
  struct Extension {
    const Bf16* matrix;  // [rows, inputs], for the weight's rows from `first` on.
    int first;
    int rows;
    int inputs;
    const Bf16* x;
    int64_t x_stride;
    bool replaces;  // x is indexed by Control::x_starts, not by route.
  };

  // Work goes across a band of row tiles before it moves to the next outputs, so blocks share both operands in L2.
  __device__ Piece Select(int work, int tiles) const {
    const int first_tile = work / (kBand * tiling_.output_tiles) * kBand;
    const int within = work - first_tile * tiling_.output_tiles;
    const int band = min(kBand, tiles - first_tile);
    return {TileAt(p_.rows, first_tile + within % band), within / band * tiling_.tile_outputs};
  }

  __device__ void CopyWeights(const Ring<Shape>& ring, int step) const {
    ring.note() = {piece_.tile.first, piece_.tile.count, piece_.first_output, piece_.tile.expert};
    ring.full().ArriveExpecting(Shape::kWeightTiles * Shape::kWeightRows * Shape::kCodeRowBytes);
    const uint64_t policy = tiling_.read_once ? EvictFirst() : EvictNormally();
#pragma unroll
    for (int i = 0; i < Shape::kWeightTiles; ++i) {
      const int input = Shape::kPacked ? step * Shape::kCodeRowBytes : step * Shape::kStageInputs + i * kTileInputs;
      CopyTensor(
          ring.weights() + i * Shape::kWeightBytes, maps_.weight,
          {input, p_.gated ? 0 : piece_.first_output, 0, p_.gated ? piece_.first_output / 8 : 0, piece_.tile.expert},
          ring.full(), policy);
    }
  }

  // Fills the ring with weights while earlier kernels finish, and returns how many stages that took.
  __device__ int LoadWeightsAhead() const {
    const int steps = min(tiling_.stages, tiling_.base_stages);
    Ring<Shape> ring = ring_;
    for (int step = 0; thread_ == 0 && step < steps; ++step, ring.Advance()) CopyWeights(ring, step);
    return steps;
  }

  // Each row's adapter slot stays in a register for now, so that the base stages need not wait for it.
  __device__ void ListRows(int (&slots)[kOwnRows]) {
#pragma unroll
    for (int i = 0; i < kOwnRows; ++i) {
      const int row = OwnRow(i);
      slots[i] = -1;
      if (row >= piece_.tile.count) continue;
      const RowOrigin origin = OriginOf(p_, piece_.tile.first + row);
      int x_start = origin.x_row * static_cast<int>(p_.x_stride / 8);
      if (p_.adapters.table != nullptr) slots[i] = __ldcg(p_.adapters.token_slots + origin.token);
      if (p_.adapters.replaces) {
        if (slots[i] >= 0 && FactorsOf(p_, slots[i], piece_.tile.expert, 0).replacement != nullptr) x_start = ~x_start;
      }
      control_.x_starts[row] = x_start;
      control_.routes[row] = origin.route;
    }
  }

  // Thread i copies the scales of the tile's weight row i, and of its token i.
  __device__ void FindScales() {
    const int row = WeightRow(thread_);
    const bool exists = row - (p_.gated ? thread_ / 8 % 2 * p_.out : 0) < p_.out && thread_ < Shape::kWeightRows;
    weight_scales_ = ScalesOf(p_, int64_t{piece_.tile.expert} * WeightRowsOf(p_) + (exists ? row : 0));
    if (Shape::kFp8Tokens && thread_ < piece_.tile.count) {
      token_scales_ = p_.x_scales + int64_t{OriginOf(p_, piece_.tile.first + thread_).x_row} * tiling_.base_stages;
    }
  }

  __device__ void CopyScales(int step) const {
    constexpr int kBytes = Shape::kScaleRowBytes;
    const uint32_t to = SharedAddress(ring_.scales());
    const int count = Shape::kMxfp4 ? min(kBytes, p_.in / kMxfp4Group - step * kBytes) : kBytes;
    if (thread_ < Shape::kWeightRows)
      CopyAsyncFew<kBytes>(to + thread_ * kBytes, weight_scales_ + step * kBytes, count);
    if (Shape::kFp8Tokens && thread_ < piece_.tile.count) {
      CopyAsyncFew<4>(to + Shape::kTokenScaleOffset + 4 * thread_, token_scales_ + step, 4);
    }
  }

  // Token rows past the tile's count keep whatever they held: they reach only sums that are never stored.
  __device__ void GatherBase(int ahead) {
    constexpr int kCopies = Shape::kRows / kRowsAtOnce;
    const int columns = TokenColumns(p_);
    int starts[kCopies];
#pragma unroll
    for (int i = 0; i < kCopies; ++i) starts[i] = CopyRow(i) < piece_.tile.count ? control_.x_starts[CopyRow(i)] : 0;
#pragma unroll 1
    for (int step = 0; step < tiling_.base_stages; ++step, ring_.Advance()) {
      ring_.WaitUntilEmpty();
      if (thread_ == 0 && step >= ahead) CopyWeights(ring_, step);
#pragma unroll
      for (int depth = 0; depth < Shape::kDepth; ++depth) {
        const int column = (step * Shape::kDepth + depth) * kTileInputs + 8 * Chunk();
        const uint4* x = reinterpret_cast<const uint4*>(p_.x + column);
        const uint32_t to = ring_.tokens() + depth * Shape::kTokenBytes;
#pragma unroll
        for (int i = 0; i < kCopies; ++i) {
          if (CopyRow(i) < piece_.tile.count)
            CopyAsync16(to + CopyOffset(i), x + starts[i], column < columns && starts[i] >= 0);
        }
      }
      if constexpr (Shape::kPacked) CopyScales(step);
      ring_.full().ArriveAfterCopies();
    }
  }

  // For tokens that lie in order. The second warp copies them, so that the two kinds of copy are issued side by side.
  __device__ void CopyBase(int ahead) {
    const int box = tiling_.token_box;
    const int rows = (piece_.tile.count + box - 1) / box * box;
#pragma unroll 1
    for (int step = 0; step < tiling_.base_stages; ++step, ring_.Advance()) {
      ring_.WaitUntilEmpty();
      if (thread_ == 0 && step >= ahead) CopyWeights(ring_, step);
      if (thread_ == kWarpSize) CopyTokens(step, rows);
      if constexpr (Shape::kPacked) {
        CopyScales(step);
        ring_.full().ArriveAfterCopies();
      } else {
        ring_.full().Arrive();
      }
      __syncwarp();
    }
  }

  __device__ void CopyTokens(int step, int rows) const {
    ring_.full().Expect(Shape::kDepth * rows * kTileRowBytes);
#pragma unroll 1
    for (int row = 0; row < rows; row += tiling_.token_box) {
#pragma unroll
      for (int i = 0; i < Shape::kDepth; ++i) {
        CopyTensor(ring_.tokens() + i * Shape::kTokenBytes + row * kTileRowBytes, maps_.tokens,
                   (step * Shape::kDepth + i) * kTileInputs, piece_.tile.first + row, ring_.full());
      }
    }
  }

  __device__ void ListSlots(const int (&slots)[kOwnRows]) {
#pragma unroll
    for (int i = 0; i < kOwnRows; ++i) {
      if (OwnRow(i) < piece_.tile.count) control_.slots[OwnRow(i)] = slots[i];
    }
  }

  __device__ void LoadAdapters() {
    // Loads queue behind the weights in flight, so each lane fetches one record and all arrive together.
    const int parts = p_.adapters.parts;
    const int lane = thread_ % kWarpSize;
    for (unsigned next = LowestSlotFrom(0); next != kNoSlot;) {
      int records = 0;
      int slot = 0;
      for (; next != kNoSlot && records + parts <= kWarpSize; next = LowestSlotFrom(next + 1), records += parts) {
        if (lane >= records) slot = next;
      }
      const LoraFactors own = FactorsOf(p_, slot, piece_.tile.expert, lane % parts);
      WaitForInputs();
#pragma unroll 1
      for (int i = 0; i < records; ++i) LoadAdapter(FromLane(i, slot), i % parts, own, i);
    }
    WaitForInputs();
    SendEmptyStage();
  }

  __device__ unsigned LowestSlotFrom(int least) const {
    unsigned lowest = kNoSlot;
    for (int row = thread_ % kWarpSize; row < piece_.tile.count; row += kWarpSize) {
      if (control_.slots[row] >= least) lowest = min(lowest, static_cast<unsigned>(control_.slots[row]));
    }
    return __reduce_min_sync(kAllLanes, lowest);
  }

  // The record is `own` of lane `lane`.
  __device__ void LoadAdapter(int slot, int part, const LoraFactors& own, int lane) {
    const Adapters& adapters = p_.adapters;
    const LoraFactors f = {.b = FromLane(lane, own.b),
                           .bias = FromLane(lane, own.bias),
                           .replacement = FromLane(lane, own.replacement),
                           .rank = FromLane(lane, own.rank),
                           .b_begin = FromLane(lane, own.b_begin),
                           .b_rows = FromLane(lane, own.b_rows)};
    if (adapters.replaces && f.replacement != nullptr) {
      Extend(slot, {static_cast<const Bf16*>(f.replacement), 0, WeightRowsOf(p_), p_.in, p_.x, 8, true});
    }
    const int first = PartBegin(adapters, part) + f.b_begin;
    const auto meets = [&](int output) { return output < first + f.b_rows && output + tiling_.tile_outputs > first; };
    if (f.rank == 0 || !(meets(piece_.first_output) || (p_.gated && meets(p_.out + piece_.first_output)))) return;
    Extend(slot, {static_cast<const Bf16*>(f.b), first, f.b_rows, f.rank,
                  adapters.shrunk + ShrunkOffset(adapters, 0, part), ShrunkOffset(adapters, 1, 0), false});
    if (f.bias != nullptr) ExtendByBias(slot, f.bias, first, f.b_rows);
  }

  __device__ void Extend(int slot, const Extension& e) {
#pragma unroll 1
    for (int begin = 0; begin < e.inputs; begin += kTileInputs, ring_.Advance()) {
      const int steps = (min(kTileInputs, e.inputs - begin) + 15) / 16;
      const int input = begin + 8 * Chunk();
      ring_.WaitUntilEmpty();
      if (Chunk() < 2 * steps) {
#pragma unroll
        for (int i = 0; i < Shape::kWeightRows / kRowsAtOnce; ++i) {
          const int64_t row = WeightRow(CopyRow(i)) - e.first;
          const bool valid = input < e.inputs && row >= 0 && row < e.rows;
          CopyAsync16(ring_.weights() + CopyOffset(i), e.matrix + (valid ? row * e.inputs + input : 0), valid);
        }
        for (int i = 0; CopyRow(i) < piece_.tile.count; ++i) {
          const int row = e.replaces ? ~control_.x_starts[CopyRow(i)] : control_.routes[CopyRow(i)];
          const bool valid = input < e.inputs && control_.slots[CopyRow(i)] == slot;
          CopyAsync16(ring_.tokens() + CopyOffset(i), e.x + (valid ? row * e.x_stride + input : 0), valid);
        }
      }
      SendNote(steps);
      ring_.full().ArriveAfterCopies();
    }
  }

  // An F32 bias is the sum of three BF16 numbers, which meet three ones.
  __device__ void ExtendByBias(int slot, const float* bias, int first, int count) {
    constexpr uint32_t kOne = 0x3f80;
    ring_.WaitUntilEmpty();
    const auto put = [](char* tile, int row, uint32_t first_pair, uint32_t second_pair) {
      *reinterpret_cast<uint4*>(tile + Swizzled(row, 0)) = {first_pair, second_pair, 0, 0};
      *reinterpret_cast<uint4*>(tile + Swizzled(row, 1)) = {};
    };
    if (thread_ < Shape::kWeightRows) {
      const int row = WeightRow(thread_) - first;
      const float value = row >= 0 && row < count ? bias[row] : 0.0F;
      const float rest = value - ToFloat(ToBf16(value));
      put(ring_.stage(), thread_, PackBf16(value, rest), ToBf16(rest - ToFloat(ToBf16(rest))));
    }
    for (int row = thread_; row < piece_.tile.count; row += kWarpgroupSize) {
      const uint32_t one = control_.slots[row] == slot ? kOne : 0;
      put(ring_.stage() + Shape::kTokenOffset, row, one << 16 | one, one);
    }
    FenceAsyncProxy();
    SendNote(1);
    ring_.full().Arrive();
    ring_.Advance();
  }

  __device__ void SendEmptyStage() {
    ring_.WaitUntilEmpty();
    SendNote(0);
    ring_.full().Arrive();
    ring_.Advance();
  }

  __device__ void SendNote(int count) const {
    if (thread_ != 0) return;
    ring_.note().count = count;
    ring_.full().Arrive();
  }

  // The weight's row in row `row` of a tile. Gated tiles alternate 8 gate rows and 8 up rows, as the tensor map does.
  __device__ int WeightRow(int row) const {
    return piece_.first_output + (p_.gated ? row / 8 % 2 * p_.out + row / 16 * 8 + row % 8 : row);
  }

  // The rows that this thread lists. The first warps, which issue the tensor copies, have the least to wait for.
  __device__ int OwnRow(int i) const { return (i + 1) * kWarpgroupSize - 1 - thread_; }

  // What this thread copies of any tile.
  __device__ int Chunk() const { return thread_ % 8; }
  __device__ int CopyRow(int i) const { return thread_ / 8 + i * kRowsAtOnce; }
  __device__ uint32_t CopyOffset(int i) const {
    return Swizzled(CopyRow(0), Chunk()) + i * kRowsAtOnce * kTileRowBytes;
  }

  const TensorMaps& maps_;
  const Product& p_;
  const Tiling& tiling_;
  Ring<Shape> ring_;
  Control<Shape>& control_;
  const int thread_ = threadIdx.x % kWarpgroupSize;
  Piece piece_;
  const char* weight_scales_ = nullptr;
  const float* token_scales_ = nullptr;
};

}  // namespace moiety::cuda
