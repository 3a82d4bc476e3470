// StripProduct: the experts' product for MXFP4 weights whose rows are not whole cache lines, when each expert has only
// a few tokens. gpt-oss's rows have 1,440 bytes.
//
// NarrowProduct copies 256 bytes of many weight rows at a time. With such rows it would read the cache line at every
// cut twice, a third more bytes in all. Here a stage of the ring is a "strip" of 16 whole rows instead: two runs of 8
// consecutive rows, which in a gated product are the gate and the up rows of the same outputs.
//
// One warp loads the strips. The multiplying warps divide a strip's inputs among them, so each keeps its part of the
// tokens in registers from one strip to the next. The storing warps add up their sums.
#include <algorithm>

#include "kernels/cuda/common/cache_hints.cuh"
#include "kernels/cuda/common/gemm/packed.h"
#include "kernels/cuda/common/gemm/tiled_expand.cuh"
#include "kernels/cuda/sm90/hopper.cuh"

namespace moiety::cuda::sm90 {
namespace {

constexpr int kRunRows = kStripRows / 2;
constexpr int kStages = 4;
constexpr int kWarpChunks = 8;  // A chunk is the inputs of one scale, whose codes take 16 bytes.
constexpr int kMostMultipliers = kMostStripInputs / (kWarpChunks * kMxfp4Group);
constexpr int kLeastStripsTaken = 2;

// How many warps a multiprocessor has registers for, with this many groups of 8 tokens.
constexpr int ResidentWarps(int groups) { return groups == 1 ? 20 : 16; }

// A stage holds, in order, the strip's codes, its scales, its biases, and each multiplying warp's sums.
struct StripLayout {
  int multipliers;
  int storers;
  int row_bytes;
  int row_scale_bytes;
  int scales_at;
  int biases_at;
  int sums_at;
  int stage_bytes;
};

// Says which tokens and outputs a stage is for. A `count` of 0 means that there is no more work.
struct alignas(16) StripNote {
  int first_row;
  int count;
  int first_output;
};

// One thread's cursor into the ring. A stage is in turn empty, full and multiplied.
class StripRing {
 public:
  struct alignas(128) Control {
    Barrier empty[kStages];
    Barrier full[kStages];
    Barrier multiplied[kStages];
    StripNote notes[kStages];
  };

  __device__ StripRing(char* shared, int stage_bytes, unsigned position = 0)
      : shared_(shared), stage_bytes_(stage_bytes), position_(position) {}

  __device__ char* stage() const { return shared_ + sizeof(Control) + index() * stage_bytes_; }
  __device__ StripNote& note() const { return control().notes[index()]; }
  __device__ Barrier& empty() const { return control().empty[index()]; }
  __device__ Barrier& full() const { return control().full[index()]; }
  __device__ Barrier& multiplied() const { return control().multiplied[index()]; }
  __device__ unsigned position() const { return position_; }
  __device__ uint32_t parity() const { return position_ / kStages % 2; }
  __device__ void Advance() { ++position_; }

 private:
  __device__ Control& control() const { return *reinterpret_cast<Control*>(shared_); }
  __device__ unsigned index() const { return position_ % kStages; }

  char* shared_;
  int stage_bytes_;
  unsigned position_;
};

__device__ __forceinline__ void CopyStrip(const Product& p, const StripLayout& layout, const StripRing& ring,
                                          int expert, int first_output) {
  const auto copy_runs = [&](int offset, const void* matrix, int64_t expert_rows, int row_bytes) {
    const char* from = static_cast<const char*>(matrix) + (expert * expert_rows + first_output) * row_bytes;
    const uint32_t to = SharedAddress(ring.stage()) + offset;
    const int bytes = kRunRows * row_bytes;
    CopyBytes(to, from, bytes, ring.full(), EvictFirst());
    CopyBytes(to + bytes, from + (p.gated ? p.out : kRunRows) * row_bytes, bytes, ring.full(), EvictFirst());
  };
  ring.full().ArriveExpecting(layout.biases_at + (p.bias != nullptr ? kStripRows * sizeof(Bf16) : 0));
  copy_runs(0, p.weight, WeightRowsOf(p), layout.row_bytes);
  copy_runs(layout.scales_at, p.scales, WeightRowsOf(p), layout.row_scale_bytes);
  if (p.bias != nullptr) copy_runs(layout.biases_at, p.bias, p.bias_stride, sizeof(Bf16));
}

// Strips are numbered through one tile of tokens after another. A block starts with one range of nearly its whole
// share, so that it seldom changes its tokens. It then takes ever shorter ranges of what is left.
__device__ __forceinline__ void LoadStrips(const Product& p, const StripLayout& layout, StripRing ring) {
  const bool leads = Lane() == 0;
  const int strip_outputs = p.gated ? kRunRows : kStripRows;
  const int tile_strips = p.out / strip_outputs;
  const int strips = FromLane(0, TileCount(p.rows)) * tile_strips;
  const int share = strips / gridDim.x;
  const int first_range = share * 15 / 16;
  int strip = blockIdx.x * first_range;
  int end = strip + first_range;
  for (int taken = share - first_range; strip < strips;) {
    while (strip < end) {
      const RowTile tile = TileAt(p.rows, strip / tile_strips);
      const int expert = FromLane(0, tile.expert);
      for (int output = strip % tile_strips * strip_outputs; output < p.out && strip < end; output += strip_outputs) {
        // The ring first fills while earlier kernels run. Wait for them here, or the wait for a stage could time out.
        if (ring.position() == kStages) WaitForInputs();
        ring.empty().Wait(ring.parity() ^ 1);
        if (leads) {
          ring.note() = {tile.first, tile.count, output};
          CopyStrip(p, layout, ring, expert, output);
        }
        __syncwarp();
        ring.Advance();
        ++strip;
      }
    }
    WaitForInputs();
    taken = max(taken / 2, kLeastStripsTaken);
    strip = gridDim.x * first_range + FromLane(0, leads ? atomicAdd(p.next_work, taken) : 0);
    end = min(strips, strip + taken);
  }
  ring.empty().Wait(ring.parity() ^ 1);
  if (!leads) return;
  ring.note() = {};
  ring.full().Arrive();
}

// The row of each run that a thread multiplies and stores. Neighbouring quads take rows two apart, which at gpt-oss's
// width lie in different banks.
__device__ __forceinline__ int OwnRow(int lane) { return lane / 16 * 4 + lane / 4 % 2 * 2 + lane / 8 % 2; }

// A multiplying warp, for kGroups groups of 8 tokens. In each "round" every thread of a quad takes a whole chunk, and
// so needs only one scale. That is not the order in which Mma takes inputs, but the tokens are in the same order.
template <int kGroups>
class StripMultiplier {
 public:
  __device__ StripMultiplier(const Product& p, const StripLayout& layout, int part)
      : p_(p), layout_(layout), part_(part) {}

  __device__ __forceinline__ void Run(StripRing ring) {
    const bool one_round = chunks() - part_ * kWarpChunks <= kWarpChunks / kRounds;
    WaitForInputs();
    for (int first_row = -1;; ring.Advance()) {
      ring.full().Wait(ring.parity());
      const StripNote note = ring.note();
      if (note.count > 0) {
        if (note.first_row != first_row) LoadTokens(note);
        first_row = note.first_row;
        if (kGroups > 1 && note.count > 8) {
          Multiply<kRounds, kGroups>(ring.stage());
        } else if (one_round) {
          Multiply<1, 1>(ring.stage());
        } else {
          Multiply<kRounds, 1>(ring.stage());
        }
      }
      __syncwarp();
      if (lane_ == 0) ring.multiplied().Arrive();
      if (note.count == 0) return;
      __syncwarp();
    }
  }

 private:
  static constexpr int kRounds = kWarpChunks / 4;
  static constexpr int kWords = 4;  // Of codes in a chunk.

  __device__ int chunks() const { return p_.in / kMxfp4Group; }
  __device__ int OwnChunk(int round) const { return part_ * kWarpChunks + 4 * round + lane_ % 4; }
  // A thread past the end of the rows reads their last chunk again, and multiplies it by zeros.
  __device__ int ChunkToRead(int round) const { return min(OwnChunk(round), chunks() - 1); }

  // A word of codes has 8 neighbouring inputs, which Mxfp4Pair pairs as i and i + 4.
  __device__ __forceinline__ void LoadTokens(const StripNote& note) {
#pragma unroll
    for (int group = 0; group < kGroups; ++group) {
      const int token = 8 * group + lane_ / 4;
      const int row = note.first_row + min(token, note.count - 1);
      const Bf16* x = p_.x + (p_.x_sorted ? row : OriginOf(p_, row).token) * p_.x_stride;
#pragma unroll
      for (int i = 0; i < kRounds * kWords; ++i) {
        // A mask, unlike a condition, lets all the loads be in flight at once.
        const uint32_t mask = token < note.count && OwnChunk(i / kWords) < chunks() ? ~0U : 0;
        const uint4 inputs = reinterpret_cast<const uint4*>(x)[ChunkToRead(i / kWords) * kWords + i % kWords];
        tokens_[group][i] = {
            __byte_perm(inputs.x, inputs.z, 0x5410) & mask, __byte_perm(inputs.x, inputs.z, 0x7632) & mask,
            __byte_perm(inputs.y, inputs.w, 0x5410) & mask, __byte_perm(inputs.y, inputs.w, 0x7632) & mask};
      }
    }
  }

  template <int kUsedRounds, int kUsedGroups>
  __device__ __forceinline__ void Multiply(char* stage) const {
    struct alignas(16) Chunk {
      uint32_t words[kWords];
    };
    float sums[kUsedGroups][4] = {};
#pragma unroll
    for (int round = 0; round < kUsedRounds; ++round) {
      Chunk codes[2];
      uint32_t factors[2];
#pragma unroll
      for (int run = 0; run < 2; ++run) {
        const int row = run * kRunRows + OwnRow(lane_);
        const int chunk = ChunkToRead(round);
        codes[run] = ReadShared<Chunk>(stage + row * layout_.row_bytes + chunk * sizeof(Chunk));
        const auto scale = ReadShared<uint8_t>(stage + layout_.scales_at + row * layout_.row_scale_bytes + chunk);
        factors[run] = Repeated(Mxfp4Factors(scale), 0);
      }
#pragma unroll
      for (int word = 0; word < kWords; ++word) {
        const auto pair = [&](int run, int nibble) { return Mxfp4Pair(codes[run].words[word], nibble, factors[run]); };
        const uint32_t first[4] = {pair(0, 0), pair(1, 0), pair(0, 1), pair(1, 1)};
        const uint32_t second[4] = {pair(0, 2), pair(1, 2), pair(0, 3), pair(1, 3)};
#pragma unroll
        for (int group = 0; group < kUsedGroups; ++group) {
          const uint4& x = tokens_[group][round * kWords + word];
          Mma(sums[group], first, x.x, x.y);
          Mma(sums[group], second, x.z, x.w);
        }
      }
    }
    auto* own = reinterpret_cast<float4*>(stage + layout_.sums_at) + part_ * kWarpSize + lane_;
#pragma unroll
    for (int group = 0; group < kUsedGroups; ++group) {
      own[group * layout_.multipliers * kWarpSize] = {sums[group][0], sums[group][1], sums[group][2], sums[group][3]};
    }
  }

  const Product& p_;
  const StripLayout& layout_;
  const int part_;  // Of the inputs.
  const int lane_ = Lane();
  uint4 tokens_[kGroups][kRounds * kWords];
};

// A thread has one weight row of each run, and two tokens of each group.
__device__ __forceinline__ void StoreStrip(const Product& p, const StripLayout& layout, const StripNote& note,
                                           const char* stage) {
  const int lane = Lane();
  const auto* biases = reinterpret_cast<const Bf16*>(stage + layout.biases_at) + OwnRow(lane);
  const float low_bias = p.bias != nullptr ? ToFloat(biases[0]) : 0;
  const float high_bias = p.bias != nullptr ? ToFloat(biases[kRunRows]) : 0;
  const auto store = [&](int token, float low, float high) {
    if (token >= note.count) return;
    Bf16* y = static_cast<Bf16*>(p.y) + (note.first_row + token) * p.y_stride + note.first_output + OwnRow(lane);
    low = fmaf(low, kLargestScale, low_bias);
    high = fmaf(high, kLargestScale, high_bias);
    y[0] = ToBf16(p.gated ? Activate(p.activation, low, high) : low);
    if (!p.gated) y[kRunRows] = ToBf16(high);
  };
  const auto* sums = reinterpret_cast<const float4*>(stage + layout.sums_at) + lane;
  for (int token = lane % 4 * 2; token < note.count; token += 8, sums += layout.multipliers * kWarpSize) {
    float4 total = sums[0];
#pragma unroll
    for (int part = 1; part < kMostMultipliers; ++part) {
      if (part >= layout.multipliers) continue;
      const float4 sum = sums[part * kWarpSize];
      total = {total.x + sum.x, total.y + sum.y, total.z + sum.z, total.w + sum.w};
    }
    store(token, total.x, total.z);
    store(token + 1, total.y, total.w);
  }
}

// The storing warps take turns, so that no warp scheduler has much more to issue than the others.
__device__ __forceinline__ void StoreStrips(const Product& p, const StripLayout& layout, StripRing ring, int turn) {
  WaitForInputs();
  for (;; ring.Advance(), turn = (turn == 0 ? layout.storers : turn) - 1) {
    ring.multiplied().Wait(ring.parity());
    const StripNote note = ring.note();
    if (note.count == 0) return;
    if (turn == 0) StoreStrip(p, layout, note, ring.stage());
    __syncwarp();
    if (Lane() == 0) ring.empty().Arrive();
    __syncwarp();
  }
}

template <int kGroups>
__global__ void __launch_bounds__(ResidentWarps(kGroups) * kWarpSize, 1)
    StripKernel(const __grid_constant__ Product p, const __grid_constant__ StripLayout layout) {
  extern __shared__ __align__(128) char shared[];
  if (threadIdx.x < kStages) {
    const StripRing own(shared, layout.stage_bytes, threadIdx.x);
    own.empty().Init(layout.storers);
    own.full().Init(1);
    own.multiplied().Init(layout.multipliers);
    FenceAsyncProxy();
  }
  __syncthreads();
  SettleRows(p.rows);
  // The shuffle keeps the address in a register. Otherwise each use would read a slow special register.
  const StripRing ring(static_cast<char*>(__cvta_shared_to_generic(FromLane(0, SharedAddress(shared)))),
                       layout.stage_bytes);
  const int warp = FromLane(0, Warp());
  // Warp 0 has the last part, which may be short. With 12 multiplying warps it shares its scheduler with the loader.
  if (warp < layout.multipliers) return StripMultiplier<kGroups>(p, layout, layout.multipliers - 1 - warp).Run(ring);
  if (warp == layout.multipliers) return LoadStrips(p, layout, ring);
  StoreStrips(p, layout, ring, warp - layout.multipliers - 1);
}

}  // namespace

void StripProduct(Context& context, const Product& p) {
  const int groups = p.rows.tile_rows <= kNarrowTileRows ? 1 : 2;
  StripLayout layout = {};
  layout.multipliers = static_cast<int>(CeilDiv(p.in / kMxfp4Group, kWarpChunks));
  layout.storers = static_cast<int>(CeilDiv(layout.multipliers, 4));
  layout.row_bytes = static_cast<int>(WeightRowBytes(p));
  layout.row_scale_bytes = static_cast<int>(ScaleCols(p.format, p.in));
  layout.scales_at = kStripRows * layout.row_bytes;
  layout.biases_at = layout.scales_at + kStripRows * layout.row_scale_bytes;
  layout.sums_at = static_cast<int>(RoundUp(layout.biases_at + kStripRows * sizeof(Bf16), 128));
  layout.stage_bytes = layout.sums_at + groups * layout.multipliers * kWarpSize * static_cast<int>(sizeof(float4));
  const int warps = layout.multipliers + 1 + layout.storers;
  const unsigned blocks = ResidentWarps(groups) / warps * context.multiprocessors();
  const int shared_bytes = static_cast<int>(sizeof(StripRing::Control)) + kStages * layout.stage_bytes;
  Launch(context, "strip product", groups == 1 ? StripKernel<1> : StripKernel<2>,
         {blocks, static_cast<unsigned>(warps * kWarpSize), shared_bytes}, p, layout);
}

}  // namespace moiety::cuda::sm90
