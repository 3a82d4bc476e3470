// The steps of carrying the state from chunk to chunk (see chunked.cuh), which each tier's scan_chunks.cu puts in its
// own order. A block takes 64 columns of one head's S through a span, and each step is the work of one warpgroup.
#pragma once

#include "kernels/cuda/common/attention/warpgroup.cuh"
#include "kernels/cuda/common/recurrent/chunked.cuh"

namespace moiety::cuda::MOIETY_TIER {

inline constexpr int kValueRows = kChunkTokens + kMostTaps - 1;

// In reading values and writing outputs, each thread takes eight columns of a few consecutive tokens.
inline constexpr int kRowLanes = kScanValues / kChunk;
inline constexpr int kOwnTokens = kChunkTokens * kRowLanes / kWarpgroupSize;
using OwnRows = uint4[kOwnTokens];

using KeyTile = GroupedTile<kChunkKeyDim>;
using SquareTile = GroupedTile<kChunkTokens>;
using ValueTile = Bf16[kChunkTokens][kScanValues];

// All tiles are swizzled as in swizzle.cuh.
struct alignas(1024) ScanStage {
  ChunkKeys convolved;  // As KeyTiles.
  Bf16 scores[kChunkTokens][kChunkTokens];
  Bf16 inverse[kChunkTokens][kChunkTokens];
  uint4 next_inputs[kValueRows][kRowLanes];  // The next chunk's values before the convolution. Not swizzled.
  ChunkDecays decays;
};

__device__ __forceinline__ int GroupThread() { return threadIdx.x % kWarpgroupSize; }
__device__ __forceinline__ int GroupWarp() { return GroupThread() / kWarpSize; }
__device__ __forceinline__ int FirstOwnToken() { return GroupThread() / kRowLanes * kOwnTokens; }

inline dim3 ScanGrid(const RecurrenceArgs& args, const ChunkedSpans& spans) {
  return {Blocks(args.shape.value_width(), kScanValues), Blocks(spans.pages.spans)};
}

// What a block computes.
struct ScanTask {
  PagedRun run;
  int head;
  int first_column;
  int first_chunk;
  int last_chunk;

  // All threads of a block of ScanGrid must make it.
  __device__ __forceinline__ ScanTask(const AttentionRows& rows, const RecurrenceArgs& args, const ChunkedSpans& spans)
      : run(RunOfSpan(rows, spans.pages.first_span + blockIdx.y), args),
        head(static_cast<int>(blockIdx.x) * kScanValues / args.shape.value_dim),
        first_column(static_cast<int>(blockIdx.x) * kScanValues % args.shape.value_dim) {
    run.ReadCount(head);
    first_chunk = __shfl_sync(kAllLanes, max(run.first() / kChunkTokens, run.source_page()), 0);
    last_chunk = __shfl_sync(kAllLanes, run.last_page(), 0);
  }

  // This thread's first column within the head, in reading values and writing outputs.
  __device__ int OwnColumn() const { return first_column + Lane() % kRowLanes * kChunk; }
};

// Copies what a chunk needs into shared memory, and convolves its values.
template <bool kDelta>
class ChunkLoader {
 public:
  __device__ ChunkLoader(const ScanTask& task, const ChunkedSpans& spans)
      : run_(task.run), shape_(run_.args.shape), place_(PlaceOf(shape_, task.head, Input::kValue)) {
    // The number that the sequence's page 0 would have, had the span reached back so far.
    const int64_t number = spans.pages.FirstNumber(blockIdx.y, run_.first_row) - run_.source_page();
    keys_ = spans.keys + number * shape_.key_heads + task.head / shape_.group();
    factors_ = spans.factors + number * shape_.value_heads + task.head;
    place_.column += task.OwnColumn();
    place_.channel += task.OwnColumn();
  }

  __device__ __forceinline__ ChunkConvolution LoadConvolution() const { return {run_.args, place_.channel}; }

  __device__ __forceinline__ void FetchFactors(int chunk, ScanStage& stage) const {
    const auto* keys = reinterpret_cast<const uint4*>(keys_ + chunk * shape_.key_heads) + GroupThread();
    const ChunkFactors& factors = factors_[chunk * shape_.value_heads];
    const uint32_t in_group = KeyTile{SharedAddress(&stage.convolved)}.At(GroupThread() / 16, GroupThread() % 16);
#pragma unroll
    for (int group = 0; group < 2 * kChunkTokens / kGroupRows; ++group) {
      CopyAsync16(in_group + group * KeyTile::kGroupBytes, keys + group * kWarpgroupSize);
    }
    // A warp copies a row of blocks, and a lane a row of one of a block's four matrices.
    const int row = GroupWarp();
#pragma unroll
    for (int col = 0; col < kBlocksAcross; ++col) {
      const uint32_t at = Swizzled(16 * row + Lane() % 16, 2 * col + Lane() / 16);
      const int from = BlockAt(row, col) * kWarpSize + Lane();
      CopyAsync16(SharedAddress(stage.scores) + at, reinterpret_cast<const uint4*>(factors.scores) + from, col <= row);
      if (!kDelta) continue;
      CopyAsync16(SharedAddress(stage.inverse) + at, reinterpret_cast<const uint4*>(factors.inverse) + from,
                  col <= row);
    }
    if (row == 0) {
      CopyAsync16(SharedAddress(&stage.decays) + 16 * Lane(), reinterpret_cast<const uint4*>(&factors.decays) + Lane());
    }
  }

  __device__ __forceinline__ void FetchInputs(int chunk, ScanStage& stage) const {
    constexpr int kRowsAtOnce = kWarpgroupSize / kRowLanes;
    const int oldest = chunk * kChunkTokens - (kMostTaps - 1);
    const int first = GroupThread() / kRowLanes;
    const uint32_t to = SharedAddress(stage.next_inputs) + GroupThread() * sizeof(uint4);
    if (oldest >= run_.position && oldest + kValueRows <= run_.end()) {
      const Bf16* from = run_.StepRow(oldest + first) + place_.column;
#pragma unroll
      for (int i = 0; i < kValueRows; i += kRowsAtOnce, from += kRowsAtOnce * run_.args.x.stride) {
        if (first + i < kValueRows) CopyAsync16(to + i * kTileRowBytes, from);
      }
      return;
    }
#pragma unroll 1
    for (int i = 0; first + i < kValueRows; i += kRowsAtOnce) {
      const Bf16* from = run_.InputAt(oldest + first + i, place_);
      CopyAsync16(to + i * kTileRowBytes, from != nullptr ? from : run_.args.x.data, from != nullptr);
    }
  }

  // Of the inputs in `stage`.
  __device__ __forceinline__ void Convolve(const ChunkConvolution& convolution, const ScanStage& stage,
                                           ValueTile& to) const {
    const int first = FirstOwnToken();
    uint4 inputs[kOwnTokens + kMostTaps - 1];
#pragma unroll
    for (int t = 0; t < kOwnTokens + kMostTaps - 1; ++t) inputs[t] = stage.next_inputs[first + t][Lane() % kRowLanes];
#pragma unroll
    for (int t = 0; t < kOwnTokens; ++t) {
      Chunk values;
      convolution.Apply(inputs + t, values);
      StoreShared(SharedAddress(to) + Swizzled(first + t, Lane() % kRowLanes), Pack8(values));
    }
  }

 private:
  const PagedRun& run_;
  const RecurrentShape& shape_;
  InputPlace place_;  // Of this thread's columns.
  const ChunkKeys* keys_;
  const ChunkFactors* factors_;
};

// Computes every formula transposed. So S^T stays in registers as F32 sums, each result is laid out as the left operand
// of the next product, and all right operands come straight from PrepareChunks.
template <bool kDelta>
class Scanner {
 public:
  // Loads the state, which earlier steps wrote, so it may come before WaitForInputs().
  __device__ __forceinline__ explicit Scanner(const ScanTask& task)
      : task_(task), run_(task.run), skip_(kDelta ? 0.0F : ValueOf(run_.args.skip, task.head)) {
    if (run_.source == nullptr) return;
#pragma unroll
    for (int i = 0; i < kChunkKeyDim / 2; i += 2) {
      const float2 pair = __ldcg(reinterpret_cast<const float2*>(OwnPart(run_.source) + OffsetOf(i)));
      state_[i] = pair.x, state_[i + 1] = pair.y;
    }
  }

  // Takes the state through `chunk`, stores it if that page is kept, and leaves the chunk's y in `out`. It calls sync()
  // before it touches shared memory.
  template <typename Sync>
  __device__ __forceinline__ void Advance(int chunk, const ScanStage& stage, const ValueTile& values, ValueTile& out,
                                          const Sync& sync) {
    const int id = chunk >= run_.first_page() ? run_.PageId(chunk) : -1;
    Step(stage, values, out, sync);
    if (id < 0) return;
    float* to = OwnPart(run_.PageOfId(id));
#pragma unroll
    for (int i = 0; i < kChunkKeyDim / 2; i += 2) {
      *reinterpret_cast<float2*>(to + OffsetOf(i)) = {state_[i], state_[i + 1]};
    }
  }

 private:
  // A thread's part of a matrix of [the block's columns of S, the chunk's tokens]. Elements 4 j to 4 j + 3 are Mma's c
  // for tokens 8 j to 8 j + 7.
  using ByToken = float[kChunkTokens / 2];
  using Updates = uint32_t[kBlocksAcross][4];

  // Element i of the thread's state is at OwnPart(page) + OffsetOf(i).
  __device__ float* OwnPart(float* page) const {
    const int column = task_.first_column + 16 * GroupWarp() + Lane() / 4;
    return run_.Matrix(page, task_.head) + column * kChunkKeyDim + Lane() % 4 * 2;
  }
  static constexpr int OffsetOf(int i) { return i / 2 % 2 * 8 * kChunkKeyDim + i / 4 * 8; }

  // Calls visit(i, the factor of element i's token).
  template <typename Visit>
  __device__ __forceinline__ static void WithFactors(const float* factors, const Visit& visit) {
#pragma unroll
    for (int j = 0; j < kChunkTokens / 8; ++j) {
      const float2 pair = reinterpret_cast<const float2*>(factors)[4 * j + Lane() % 4];
#pragma unroll
      for (int i = 0; i < 4; ++i) visit(4 * j + i, i % 2 == 0 ? pair.x : pair.y);
    }
  }
  __device__ __forceinline__ static float ElementOf(const Updates& packed, int i) {
    return i % 2 == 0 ? LowHalf(packed[i / 8][i / 2 % 4]) : HighHalf(packed[i / 8][i / 2 % 4]);
  }

  template <typename Sync>
  __device__ __forceinline__ void Step(const ScanStage& stage, const ValueTile& values, ValueTile& out,
                                       const Sync& sync) {
    const KeyTile keys = {SharedAddress(stage.convolved.keys)};
    uint32_t state[kChunkKeyDim / 16][4];
    PackLeft(state_, state);
    sync();
    const float decay = stage.decays.from_start[kChunkTokens - 1];
    Updates left;
#pragma unroll
    for (int step = 0; step < kBlocksAcross; ++step) {
      LoadMatricesTransposed(left[step], SharedAddress(values[16 * step]) +
                                             Swizzled(Lane() / 16 * 8 + Lane() % 8, 2 * GroupWarp() + Lane() / 8 % 2));
    }
    ByToken u;
    ByToken y;
    if (kDelta) StartScores(state, keys, u);
    StartScores(state, keys.From(kChunkTokens), y);

    if constexpr (kDelta) {
      WaitForProducts<1>();
      Pin(u);
      WithFactors(stage.decays.from_start,
                  [&](int i, float factor) { u[i] = fmaf(-factor, u[i], ElementOf(left, i)); });
      PackLeft(u, left);
      StartMixing</*kAdds=*/false>(left, SquareTile{SharedAddress(stage.inverse)}, u);
    }
    WaitForProducts<kDelta ? 1 : 0>();
#pragma unroll
    for (float& value : state_) value *= decay;
    Pin(state_);
    Pin(y);
    WithFactors(stage.decays.from_start, [&](int i, float factor) {
      y[i] = kDelta ? y[i] * factor : fmaf(y[i], factor, skip_ * ElementOf(left, i));
    });
    Pin(y);
    if constexpr (kDelta) {
      WaitForProducts<0>();
      Pin(u);
      PackLeft(u, left);
    }

    StartMixing</*kAdds=*/true>(left, SquareTile{SharedAddress(stage.scores)}, y);
    Updates decayed;
    WithFactors(stage.decays.to_end,
                [&](int i, float factor) { u[i] = factor * (kDelta ? u[i] : ElementOf(left, i)); });
    PackLeft(u, decayed);
    StartValues(decayed, keys, state_);
    WaitForProducts<1>();
    Pin(y);
#pragma unroll
    for (int j = 0; j < kChunkTokens / 8; ++j) {
      StoreTransposed(SharedAddress(out[8 * j]) + Swizzled(Lane() % 8, 2 * GroupWarp() + Lane() / 8 % 2),
                      PackBf16(y[4 * j], y[4 * j + 1]), PackBf16(y[4 * j + 2], y[4 * j + 3]));
    }
    WaitForProducts<0>();
    Pin(state_);
  }

  const ScanTask& task_;
  const PagedRun& run_;
  float skip_;
  float state_[kChunkKeyDim / 2] = {};
};

__device__ __forceinline__ void ReadOwnRows(const ValueTile& tile, OwnRows& rows) {
#pragma unroll
  for (int t = 0; t < kOwnTokens; ++t) {
    rows[t] = *reinterpret_cast<const uint4*>(reinterpret_cast<const char*>(tile) +
                                              Swizzled(FirstOwnToken() + t, Lane() % kRowLanes));
  }
}

// Writes those of this thread's rows of `chunk` that are tokens of the step.
__device__ __forceinline__ void WriteOwnRows(const ScanTask& task, int chunk, const OwnRows& rows) {
  const PagedRun& run = task.run;
  const View& outputs = run.args.out;
  const int first = chunk * kChunkTokens + FirstOwnToken();
  Bf16* out = static_cast<Bf16*>(outputs.data) + run.RowOf(first) * outputs.stride +
              task.head * run.args.shape.value_dim + task.OwnColumn();
#pragma unroll
  for (int t = 0; t < kOwnTokens; ++t, out += outputs.stride) {
    if (first + t >= run.position && first + t < run.end()) *reinterpret_cast<uint4*>(out) = rows[t];
  }
}

}  // namespace moiety::cuda::MOIETY_TIER
