// The loading warpgroup of the tiled product. Its first thread copies weights by tensor map; all gather tokens and
// adapter factors, 16 bytes each. A stage is full after an arrival from each thread and one more with the note.
#pragma once

#include "kernels/cuda/gemm/tiled_ring.cuh"

namespace moiety::cuda {

inline constexpr int kFullArrivals = kWarpgroupSize + 1;

template <typename Shape>
class Loader {
 public:
  __device__ Loader(const CUtensorMap& map, const Product& p, const Tiling& tiling, const Ring<Shape>& ring)
      : map_(map), p_(p), tiling_(tiling), ring_(ring), control_(ring.control) {}

  __device__ void Run() {
    const int total = TileCount(p_.rows) * tiling_.output_tiles;
    int work = blockIdx.x;
    int ahead = 0;
    if (work < total) {
      Select(work);
      ahead = LoadWeightsAhead();
    }
    WaitForInputs();
    while (work < total) {
      int next = work + gridDim.x;
      if (thread_ == 0 && p_.next_work != nullptr) next = gridDim.x + atomicAdd(p_.next_work, 1);
      int slots[kOwnRows];
      ListRows(slots);
      LoadBase(ahead);
      ahead = 0;
      if (thread_ == 0) control_.next_work = next;
      if (p_.adapters.table != nullptr) LoadAdapters(slots);
      SyncWarpgroup<kBarrier>();
      work = control_.next_work;
      if (work < total) Select(work);
    }
    SendEmptyStage();
    asm volatile("cp.async.wait_all;" ::: "memory");
  }

 private:
  static constexpr int kBarrier = 1;
  static constexpr int kOwnRows = (Shape::kRows + kWarpgroupSize - 1) / kWarpgroupSize;
  static constexpr int kRowsAtOnce = kWarpgroupSize / 8;
  static constexpr unsigned kNoSlot = UINT32_MAX;

  // Further inputs of the product for one adapter's rows: `matrix` against `x`.
  struct Extension {
    const Bf16* matrix;  // [rows, inputs], for the weight's rows from `first` on.
    int first;
    int rows;
    int inputs;
    const Bf16* x;
    int64_t x_stride;
    bool replaces;  // x has the product's own rows, not one for each route.
  };

  __device__ void Select(int work) {
    tile_ = TileAt(p_.rows, work / tiling_.output_tiles);
    first_output_ = work % tiling_.output_tiles * tiling_.tile_outputs;
  }

  __device__ void CopyWeights(const Ring<Shape>& ring, int step) const {
    ring.note() = {tile_.first, tile_.count, first_output_};
    ring.full().ArriveExpecting(Shape::kDepth * Shape::kWeightBytes);
    const uint64_t policy = tiling_.read_once ? EvictFirst() : EvictNormally();
#pragma unroll
    for (int i = 0; i < Shape::kDepth; ++i) {
      const int input = step * Shape::kStageInputs + i * kTileInputs;
      CopyTensor(ring.weights() + i * Shape::kWeightBytes, map_,
                 {input, p_.gated ? 0 : first_output_, 0, p_.gated ? first_output_ / 8 : 0, tile_.expert}, ring.full(),
                 policy);
    }
  }

  // Fills the ring with weights while earlier kernels finish, and returns how many stages that took.
  __device__ int LoadWeightsAhead() const {
    const int steps = min(tiling_.stages, tiling_.base_stages);
    Ring<Shape> ring = ring_;
    for (int step = 0; thread_ == 0 && step < steps; ++step, ring.Advance()) CopyWeights(ring, step);
    if (tiling_.prefetch && tile_.first == 0 && thread_ % kWarpSize == 0) {
      const int64_t rows = min(Shape::kWeightRows, p_.out - first_output_);
      Prefetch(p_.weight + static_cast<int64_t>(first_output_) * p_.in, rows * p_.in, thread_ / kWarpSize, 4);
    }
    return steps;
  }

  // Each row's adapter slot stays in a register for now, so that the base stages need not wait for it.
  __device__ void ListRows(int (&slots)[kOwnRows]) {
#pragma unroll
    for (int i = 0; i < kOwnRows; ++i) {
      const int row = thread_ + i * kWarpgroupSize;
      slots[i] = -1;
      if (row >= tile_.count) continue;
      RowOrigin origin = OriginOf(p_, tile_.first + row);
      if (p_.adapters.table != nullptr) slots[i] = p_.adapters.token_slots[origin.token];
      if (p_.adapters.replaces) {
        if (slots[i] >= 0 && FactorsOf(p_, slots[i], tile_.expert, 0).replacement != nullptr)
          origin.x_row = ~origin.x_row;
      }
      control_.x_rows[row] = origin.x_row;
      control_.routes[row] = origin.route;
    }
    SyncWarpgroup<kBarrier>();
  }

  // Token rows past the tile's count keep whatever they held: they reach only sums that are never stored.
  __device__ void LoadBase(int ahead) {
    constexpr int kCopies = Shape::kRows / kRowsAtOnce;
    const Bf16* x[kCopies];
    unsigned zeros = 0;
#pragma unroll
    for (int i = 0; i < kCopies; ++i) {
      const int x_row = CopyRow(i) < tile_.count ? control_.x_rows[CopyRow(i)] : 0;
      if (x_row < 0) zeros |= 1U << i;
      x[i] = p_.x + max(x_row, 0) * p_.x_stride;
    }
#pragma unroll 1
    for (int step = 0; step < tiling_.base_stages; ++step, ring_.Advance()) {
      ring_.WaitUntilEmpty();
      if (thread_ == 0 && step >= ahead) CopyWeights(ring_, step);
#pragma unroll
      for (int depth = 0; depth < Shape::kDepth; ++depth) {
        const int input = step * Shape::kStageInputs + depth * kTileInputs + 8 * Chunk();
        const unsigned skipped = input < p_.in ? zeros : UINT32_MAX;
        const int offset = input < p_.in ? input : 0;
        const uint32_t to = ring_.tokens() + depth * Shape::kTokenBytes;
#pragma unroll
        for (int i = 0; i < kCopies; ++i) {
          if (CopyRow(i) < tile_.count) CopyAsync16(to + CopyOffset(i), x[i] + offset, (skipped >> i & 1) == 0);
        }
      }
      ring_.full().ArriveAfterCopies();
    }
  }

  __device__ void LoadAdapters(const int (&slots)[kOwnRows]) {
#pragma unroll
    for (int i = 0; i < kOwnRows; ++i) {
      if (thread_ + i * kWarpgroupSize < tile_.count) control_.slots[thread_ + i * kWarpgroupSize] = slots[i];
    }
    SyncWarpgroup<kBarrier>();
    for (unsigned slot = LowestSlotFrom(0); slot != kNoSlot; slot = LowestSlotFrom(slot + 1)) {
#pragma unroll 1
      for (int part = 0; part < p_.adapters.parts; ++part) LoadAdapter(slot, part);
    }
    SendEmptyStage();
  }

  __device__ unsigned LowestSlotFrom(int least) const {
    unsigned lowest = kNoSlot;
    for (int row = thread_ % kWarpSize; row < tile_.count; row += kWarpSize) {
      if (control_.slots[row] >= least) lowest = min(lowest, static_cast<unsigned>(control_.slots[row]));
    }
    return __reduce_min_sync(kAllLanes, lowest);
  }

  __device__ void LoadAdapter(int slot, int part) {
    const Adapters& adapters = p_.adapters;
    const LoraFactors f = FactorsOf(p_, slot, tile_.expert, part);
    if (adapters.replaces && f.replacement != nullptr) {
      Extend(slot, {static_cast<const Bf16*>(f.replacement), 0, p_.gated ? 2 * p_.out : p_.out, p_.in, p_.x,
                    p_.x_stride, true});
    }
    const int first = PartBegin(adapters, part) + f.b_begin;
    const auto meets = [&](int output) { return output < first + f.b_rows && output + tiling_.tile_outputs > first; };
    if (f.rank == 0 || !(meets(first_output_) || (p_.gated && meets(p_.out + first_output_)))) return;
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
        for (int i = 0; CopyRow(i) < tile_.count; ++i) {
          const int row = e.replaces ? ~control_.x_rows[CopyRow(i)] : control_.routes[CopyRow(i)];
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
    for (int row = thread_; row < tile_.count; row += kWarpgroupSize) {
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
    return first_output_ + (p_.gated ? row / 8 % 2 * p_.out + row / 16 * 8 + row % 8 : row);
  }

  // What this thread copies of any tile.
  __device__ int Chunk() const { return thread_ % 8; }
  __device__ int CopyRow(int i) const { return thread_ / 8 + i * kRowsAtOnce; }
  __device__ uint32_t CopyOffset(int i) const {
    return Swizzled(CopyRow(0), Chunk()) + i * kRowsAtOnce * kTileRowBytes;
  }

  const CUtensorMap& map_;
  const Product& p_;
  const Tiling& tiling_;
  Ring<Shape> ring_;
  Control<Shape>& control_;
  const int thread_ = threadIdx.x % kWarpgroupSize;
  RowTile tile_;
  int first_output_ = 0;
};

}  // namespace moiety::cuda
