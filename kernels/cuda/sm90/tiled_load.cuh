// The loading warpgroup of the tiled product. tiled_ring.cuh describes the design and its terms.
//
// It chooses the block's pieces of work and fills the ring's stages for each. Weights are copied by TMA, and so are
// tokens whose rows are consecutive in x. Other tokens, scales and adapter factors are gathered by the threads, with
// cp.async.
#pragma once

#include "kernels/cuda/common/cache_hints.cuh"
#include "kernels/cuda/common/gemm/extension.cuh"
#include "kernels/cuda/sm90/tiled_ring.cuh"

namespace moiety::cuda::sm90 {

// A stage is full when each loading thread has arrived at its barrier, thread 0 has arrived once more after writing the
// note, and the bytes of its TMA copies have landed.
inline constexpr int kFullArrivals = kWarpgroupSize + 1;

template <typename Shape>
class Loader {
 public:
  __device__ Loader(const TensorMaps& maps, const Product& p, const Tiling& tiling, const Ring<Shape>& ring)
      : maps_(maps), p_(p), tiling_(tiling), ring_(ring), control_(ring.control) {}

  __device__ __forceinline__ void Run() {
    const int tiles = TileCount(p_.rows);
    const int total = tiles * tiling_.output_tiles * tiling_.splits;
    const int takers = gridDim.x >> PairBits();
    int work = blockIdx.x >> PairBits();
    int ahead = 0;
    if (work < total) {
      piece_ = Select(work, tiles);
      ahead = LoadWeightsAhead();
    }
    if (!p_.x_ready) WaitForInputs();
    const bool adapted = p_.adapters.table != nullptr;
    while (work < total) {
      int next = work + takers;
      if (thread_ == 0 && PairRank() == 0 && p_.next_work != nullptr) next = takers + atomicAdd(p_.next_work, 1);
      int slots[kOwnRows];
      if (tiling_.token_box == 0 || adapted) ListRows(slots);
      if constexpr (Shape::kPacked) FindScales();
      // GatherBase needs the lists that ListRows wrote. Also, a barrier must separate the reads of control_.next_work
      // from its next write; with adapters, the barrier after LoadAdapters does that.
      if (tiling_.token_box == 0 || !adapted) SyncWarpgroup<kBarrier>();
      if constexpr (Shape::kWeightsLead) SendFirstWeights(ahead);
      if (tiling_.token_box > 0) {
        CopyBase(ahead);
      } else {
        GatherBase(ahead);
      }
      ahead = 0;
      if (thread_ == 0) AnnounceWork(next);
      if (adapted) ListSlots(slots);
      SyncWarpgroup<kBarrier>();
      work = control_.next_work;
      const Piece upcoming = work < total ? Select(work, tiles) : Piece{};
      if (adapted) {
        LoadAdapters();
        SyncWarpgroup<kBarrier>();
      }
      piece_ = upcoming;
      __syncwarp();
    }
    WaitForInputs();
    SendEmptyStage();
    // A block must outlive its partner's arrivals at its barriers.
    for (int i = 1; PairBits() != 0 && i < tiling_.stages; ++i, ring_.Advance()) ring_.WaitUntilEmpty();
    asm volatile("cp.async.wait_all;" ::: "memory");
  }

 private:
  static constexpr int kBarrier = 1;
  static constexpr int kOwnRows = (Shape::kRows + kWarpgroupSize - 1) / kWarpgroupSize;
  static constexpr int kRowsAtOnce = kWarpgroupSize / 8;

  struct Piece {
    RowTile tile;
    int first_output = 0;
    int work = 0;
    int first_stage = 0;
    int end_stage = 0;
  };

  __device__ int PairBits() const { return Shape::kCanPair ? tiling_.pair_bits : 0; }
  __device__ int PairRank() const { return blockIdx.x & PairBits(); }

  // Sets Control::next_work, in a pair to the first block's choice. A piece has more stages than the ring, so the
  // second block has read the number before the first can send another.
  __device__ void AnnounceWork(int next) {
    if (PairRank() == 0) {
      control_.next_work = next;
      if (PairBits() != 0) Mailbox(1, control_.next_work_sent).Send(&control_.next_work, next);
    } else {
      control_.next_work_sent.ArriveExpecting(sizeof(int));
      control_.next_work_sent.Wait(pieces_++ % 2);
    }
  }

  __device__ Piece Select(int work, int tiles) const {
    const PieceTiles at = TilesInBands(work / tiling_.splits, tiling_.band, tiles, tiling_.output_tiles);
    const int output_tile = (at.output_tile << PairBits()) + PairRank();
    return {TileAt(p_.rows, at.row_tile), output_tile * tiling_.tile_outputs, work, tiling_.FirstStage(work),
            tiling_.EndStage(work)};
  }

  // Starts the TMA copy of the weights of base stage `step`. One thread calls.
  __device__ void CopyWeights(const Ring<Shape>& ring, int step) const {
    if (step == piece_.first_stage) {
      ring.note() = {piece_.tile.first, piece_.tile.count, piece_.first_output, piece_.tile.expert, piece_.work};
    }
    ring.full().ArriveExpecting(Shape::kWeightTiles * Shape::kBoxBytes);
    const uint64_t policy = tiling_.read_once ? EvictFirst() : EvictNormally();
    const bool by_groups = p_.gated || Shape::kTwelveBits;
#pragma unroll
    for (int i = 0; i < Shape::kWeightTiles; ++i) {
      CopyTensor(ring.weights() + i * Shape::kWeightBytes, maps_.weight,
                 {BoxColumn(step, i), by_groups ? 0 : piece_.first_output, 0, by_groups ? piece_.first_output / 8 : 0,
                  piece_.tile.expert},
                 ring.full(), policy);
    }
  }

  // Gives the current stage the weights of `step`, unless that is before `ahead`, and so has them already.
  __device__ void SendWeights(int step, int ahead) const {
    if (thread_ != 0 || step < ahead) return;
    if (Shape::kWeightsLead && step == piece_.end_stage) return ring_.full().Arrive();
    CopyWeights(ring_, step);
  }

  __device__ void SendFirstWeights(int ahead) {
    ring_.WaitUntilEmpty();
    SendWeights(piece_.first_stage, ahead);
    ring_.full().Arrive();
    ring_.Advance();
  }

  // Where a stage's weight tile number `tile` begins, on the first axis of the tensor map.
  __device__ static int BoxColumn(int step, int tile) {
    if (Shape::kPlain) return step * Shape::kStageInputs + tile * kTileInputs;
    if (Shape::kPacked) return step * Shape::kCodeRowBytes;
    const int half = step * Shape::kDepth;
    return (half / 2 * kTwelveBitBlockBytes + half % 2 * kHalfBytes) / sizeof(uint64_t);
  }

  // Starts to copy the first piece's weights while earlier kernels are still running, and returns the first step that
  // it leaves.
  __device__ int LoadWeightsAhead() const {
    const int end = min(piece_.first_stage + tiling_.stages, piece_.end_stage);
    Ring<Shape> ring = ring_;
    for (int step = piece_.first_stage; thread_ == 0 && step < end; ++step, ring.Advance()) CopyWeights(ring, step);
    return end;
  }

  // Fills Control::x_starts and Control::routes for the piece's rows. Their adapter slots are returned in registers,
  // and ListSlots stores them later, so that the base stages need not wait for that load.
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

  // Finds the scales that this thread will copy for each stage: thread i takes those of the tile's weight row i, and of
  // its token i.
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
    const int first = step / (Shape::kScaledInputs / Shape::kStageInputs) * kBytes;
    const int count = Shape::kFourBits ? min(kBytes, p_.in / kMxfp4Group * Shape::kNibbleScaleBytes - first) : kBytes;
    if (thread_ < Shape::kWeightRows) CopyAsyncFew<kBytes>(to + thread_ * kBytes, weight_scales_ + first, count);
    if (Shape::kFp8Tokens && thread_ < piece_.tile.count) {
      CopyAsyncFew<4>(to + Shape::kTokenScaleOffset + 4 * thread_, token_scales_ + step, 4);
    }
  }

  // Fills the base stages, gathering each token's row from wherever it lies in x. The steps before `ahead` already have
  // their weights. A stage's token rows past the piece's count have any data, which only affects sums that are never
  // stored.
  __device__ void GatherBase(int ahead) {
    // With 256 rows this warpgroup's instructions slow the multipliers. So each copy has an address of its own, which
    // serves several stages with constant offsets, and two copies share a test.
    constexpr int kCopies = Shape::kRows / kRowsAtOnce;
    constexpr int kStagesAtOnce = Shape::kRows == kHugeTileRows ? 4 : 1;
    constexpr int kStageColumns = Shape::kDepth * kTileInputs;
    const int columns = TokenColumns(p_);
    int column = piece_.first_stage * kStageColumns + 8 * Chunk();
    const int rows_left = piece_.tile.count - CopyRow(0);
    const Bf16* rows[kCopies];
    uint32_t replaced = 0;
#pragma unroll
    for (int i = 0; i < kCopies; ++i) {
      const int start = i * kRowsAtOnce < rows_left ? control_.x_starts[CopyRow(i)] : 0;
      if (start < 0) replaced |= 1 << i;
      rows[i] = p_.x + 8 * int64_t{max(start, ~start)} + column;
    }
#pragma unroll 1
    for (int step = piece_.first_stage;;) {
#pragma unroll
      for (int stage = 0; stage < kStagesAtOnce; ++stage) {
        ring_.WaitUntilEmpty();
        SendWeights(step + (Shape::kWeightsLead ? 1 : 0), ahead);
#pragma unroll
        for (int depth = 0; depth < Shape::kDepth; ++depth, column += kTileInputs) {
          GatherTile(ring_.tokens() + depth * Shape::kTokenBytes, rows, stage * kStageColumns + depth * kTileInputs,
                     rows_left, column < columns ? replaced : UINT32_MAX);
        }
        if constexpr (Shape::kPacked) CopyScales(step);
        ring_.full().ArriveAfterCopies();
        ring_.Advance();
        if (++step == piece_.end_stage) return;
      }
#pragma unroll
      for (const Bf16*& row : rows) {
        row += kStagesAtOnce * kStageColumns;
        asm volatile("" : "+l"(row));
      }
    }
  }

  // Copies this thread's chunks of a tile from `offset` values past `rows`. The rows with a bit in `zeros` get zeros.
  template <int kCopies>
  __device__ __forceinline__ void GatherTile(uint32_t tile, const Bf16* const (&rows)[kCopies], int offset,
                                             int rows_left, uint32_t zeros) const {
    constexpr int kEachTest = kCopies > 4 ? 2 : 1;
    const auto copy = [&](int i, bool valid) { CopyAsync16(tile + CopyOffset(i), rows[i] + offset, valid); };
    if (__builtin_expect(zeros != 0, 0)) {
#pragma unroll
      for (int i = 0; i < kCopies; ++i) copy(i, (zeros >> i & 1) == 0);
    } else {
      asm volatile("" : "+r"(rows_left));  // Or the compiler would keep every test's result in a register.
#pragma unroll
      for (int i = 0; i < kCopies; ++i) {
        if ((i - i % kEachTest) * kRowsAtOnce < rows_left) copy(i, true);
      }
    }
  }

  // Fills the base stages when the tokens' rows are consecutive in x, so that TMA can copy them. The first warp issues
  // the weights' copies and the second the tokens', in parallel.
  __device__ void CopyBase(int ahead) {
    const int box = tiling_.token_box;
    const int rows = (piece_.tile.count + box - 1) / box * box;
#pragma unroll 1
    for (int step = piece_.first_stage; step < piece_.end_stage; ++step, ring_.Advance()) {
      ring_.WaitUntilEmpty();
      SendWeights(step + (Shape::kWeightsLead ? 1 : 0), ahead);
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
    for (int row = PairRank() * tiling_.token_box; row < rows; row += tiling_.token_box << PairBits()) {
#pragma unroll
      for (int i = 0; i < Shape::kDepth; ++i) {
        const uint32_t to = ring_.tokens() + i * Shape::kTokenBytes + row * kTileRowBytes;
        const int column = (step * Shape::kDepth + i) * kTileInputs;
        if (PairBits() != 0) {
          CopyTensorToPair(to, maps_.tokens, column, piece_.tile.first + row, ring_.full());
        } else {
          CopyTensor(to, maps_.tokens, column, piece_.tile.first + row, ring_.full());
        }
      }
    }
  }

  __device__ void ListSlots(const int (&slots)[kOwnRows]) {
#pragma unroll
    for (int i = 0; i < kOwnRows; ++i) {
      if (OwnRow(i) < piece_.tile.count) control_.slots[OwnRow(i)] = slots[i];
    }
  }

  // Sends the stages of each adapter that the piece's rows use, in order of adapter slot, and then the stage that ends
  // the piece.
  __device__ void LoadAdapters() {
    // A load from global memory is slow here, as it queues behind the weights in flight. So each lane fetches one
    // adapter record, and up to 32 arrive in one wait.
    const int parts = p_.adapters.parts;
    const int lane = thread_ % kWarpSize;
    const auto slot_from = [&](int least) { return LowestSlotFrom(control_.slots, piece_.tile.count, least); };
    for (int next = piece_.first_stage == 0 ? slot_from(0) : -1; next >= 0;) {
      int records = 0;
      int slot = 0;
      for (; next >= 0 && records + parts <= kWarpSize; next = slot_from(next + 1), records += parts) {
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

  // Sends the stages for one part of one adapter, unless it adds nothing to this piece's outputs. Its record is the
  // `own` that lane number `lane` holds.
  __device__ void LoadAdapter(int slot, int part, const LoraFactors& own, int lane) {
    const LoraFactors f = {.b = FromLane(lane, own.b),
                           .bias = FromLane(lane, own.bias),
                           .replacement = FromLane(lane, own.replacement),
                           .rank = FromLane(lane, own.rank),
                           .b_begin = FromLane(lane, own.b_begin),
                           .b_rows = FromLane(lane, own.b_rows)};
    if (p_.adapters.replaces && f.replacement != nullptr) Extend(slot, Extension::OfReplacement(p_, f));
    const Extension e = Extension::OfFactor(p_, f, part);
    const auto meets = [&](int output) { return output < e.first + e.rows && output + tiling_.tile_outputs > e.first; };
    if (f.rank == 0 || !(meets(piece_.first_output) || (p_.gated && meets(p_.out + piece_.first_output)))) return;
    Extend(slot, e);
    if (f.bias != nullptr) ExtendByBias(slot, f.bias, e.first, e.rows);
  }

  // Sends an extension as stages of up to kTileInputs inputs. Rows that are not in adapter slot `slot` get zeros.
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
          // Control::x_starts counts in chunks of 8 values, not in rows.
          const int row = e.replaces ? ~control_.x_starts[CopyRow(i)] : control_.routes[CopyRow(i)];
          const bool valid = input < e.inputs && control_.slots[CopyRow(i)] == slot;
          CopyAsync16(ring_.tokens() + CopyOffset(i), e.x + (valid ? row * (e.replaces ? 8 : e.x_stride) + input : 0),
                      valid);
        }
      }
      SendNote(steps);
      ring_.full().ArriveAfterCopies();
    }
  }

  // Adds an adapter's F32 bias through one more stage. To keep its precision, each bias is split into three BF16
  // numbers that sum to it, which are multiplied by three ones in the rows of this adapter.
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

  // Which row of the expert's weight is row `row` of the piece's weight tile. A gated tile alternates 8 gate rows and
  // their 8 up rows, as the tensor map does.
  __device__ int WeightRow(int row) const {
    return piece_.first_output + (p_.gated ? row / 8 % 2 * p_.out + row / 16 * 8 + row % 8 : row);
  }

  // The i-th row that this thread handles in ListRows. Rows are dealt from the last thread down, to spare the first
  // warps, which issue the TMA copies.
  __device__ int OwnRow(int i) const { return (i + 1) * kWarpgroupSize - 1 - thread_; }

  // When the threads gather a tile, each copies the 16-byte chunk Chunk() of the rows CopyRow(0), CopyRow(1), and so
  // on.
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
  int pieces_ = 0;  // Counted only by the second block of a pair.
  const char* weight_scales_ = nullptr;
  const float* token_scales_ = nullptr;
};

}  // namespace moiety::cuda::sm90
