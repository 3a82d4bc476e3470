// The part of the chunked recurrence that carries the state from chunk to chunk (see chunked.cuh), with wgmma.
//
// A block is one warpgroup, and takes 64 columns of one head's S through a span. It computes every formula transposed.
// So S^T stays in registers as F32 sums, each result is laid out as the left operand of the next product, and all right
// operands come straight from PrepareChunks. It convolves its own columns of V while the first products run.
#include "kernels/cuda/attention/warpgroup.cuh"
#include "kernels/cuda/recurrent/chunked.cuh"

namespace moiety::cuda {
namespace {

constexpr int kThreads = kWarpgroupSize;
constexpr int kStages = 3;
constexpr int kValueRows = kChunkTokens + kMostTaps - 1;

using KeyTile = GroupedTile<kChunkKeyDim>;

// All tiles are swizzled as in hopper.cuh.
struct alignas(1024) Stage {
  ChunkKeys convolved;  // As KeyTiles.
  Bf16 scores[kChunkTokens][kChunkTokens];
  Bf16 inverse[kChunkTokens][kChunkTokens];
  Bf16 values[kValueRows][kScanValues];  // Before the convolution.
  ChunkDecays decays;
};

struct Memory {
  Stage stages[kStages];
  Bf16 y[2][kChunkTokens][kScanValues];
};

// A thread's part of a matrix of [the block's columns of S, the chunk's tokens]. Elements 4 j to 4 j + 3 are Mma's c
// for tokens 8 j to 8 j + 7.
using ByToken = float[kChunkTokens / 2];

// Calls visit(i, the factor of element i's token).
template <typename Visit>
__device__ __forceinline__ void WithFactors(const float* factors, const Visit& visit) {
#pragma unroll
  for (int j = 0; j < kChunkTokens / 8; ++j) {
    const float2 pair = reinterpret_cast<const float2*>(factors)[4 * j + threadIdx.x % 4];
#pragma unroll
    for (int i = 0; i < 4; ++i) visit(4 * j + i, i % 2 == 0 ? pair.x : pair.y);
  }
}

template <bool kDelta>
class Scanner {
 public:
  __device__ Scanner(const PagedRun& run, const ChunkedSpans& spans, int head, int first_column, Memory& memory)
      : run_(run),
        args_(run.args),
        spans_(spans),
        head_(head),
        key_head_(head / args_.shape.group()),
        first_column_(first_column),
        first_number_(spans.pages.FirstNumber(blockIdx.y, run.first_row) - run.source_page()),
        place_(PlaceOf(args_.shape, head, Input::kValue)),
        skip_(kDelta ? 0.0F : ValueOf(args_.skip, head)),
        memory_(memory) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int channel = place_.channel + OwnColumn(half);
      const auto* bias = static_cast<const Bf16*>(args_.conv_bias.data);
      const uint2 taps = static_cast<const uint2*>(args_.conv_weight.data)[channel];
      taps_[half] = {LowHalf(taps.x), HighHalf(taps.x), LowHalf(taps.y), HighHalf(taps.y)};
      bias_[half] = bias != nullptr ? ToFloat(bias[channel]) : 0.0F;
    }
    place_.column += first_column + threadIdx.x % 8 * kChunk;
    place_.channel += first_column + threadIdx.x % 8 * kChunk;
  }

  __device__ __forceinline__ void Run() {
    const float* source = run_.source != nullptr ? run_.Matrix(run_.source, head_) : nullptr;
#pragma unroll
    for (int i = 0; i < kChunkKeyDim / 2; i += 2) {
      const float2 pair = source != nullptr ? __ldcg(reinterpret_cast<const float2*>(source + OffsetOf(i))) : float2{};
      state_[i] = pair.x, state_[i + 1] = pair.y;
    }
    WaitForInputs();
    const int first = max(run_.first() / kChunkTokens, run_.source_page());
    Fetch(first);
    Fetch(first + 1);
#pragma unroll 1
    for (int chunk = first; chunk <= run_.last_page(); ++chunk) {
      WaitForCopies<kStages - 2>();
      FenceAsyncProxy();
      __syncthreads();
      const int id = chunk >= run_.first_page() ? run_.PageId(chunk) : -1;
      Step(chunk);
      if (id < 0) continue;
      float* to = run_.Matrix(run_.PageOfId(id), head_);
#pragma unroll
      for (int i = 0; i < kChunkKeyDim / 2; i += 2) {
        *reinterpret_cast<float2*>(to + OffsetOf(i)) = {state_[i], state_[i + 1]};
      }
    }
    __syncthreads();
    WriteOutput(run_.last_page());
  }

 private:
  using Updates = uint32_t[kBlocksAcross][4];

  __device__ static int warp() { return threadIdx.x / kWarpSize; }
  __device__ static int lane() { return threadIdx.x % kWarpSize; }
  __device__ int OwnColumn(int half) const { return first_column_ + 16 * warp() + lane() / 4 + 8 * half; }
  // Where element i of the state is in a page's matrix.
  __device__ int OffsetOf(int i) const { return OwnColumn(i / 2 % 2) * kChunkKeyDim + i / 4 * 8 + lane() % 4 * 2; }
  __device__ Stage& StageOf(unsigned chunk) const { return memory_.stages[chunk % kStages]; }

  __device__ __forceinline__ void Fetch(int chunk) {
    if (chunk > run_.last_page()) return CommitCopies();
    Stage& stage = StageOf(chunk);
    const ChunkKeys& keys = spans_.keys[(first_number_ + chunk) * args_.shape.key_heads + key_head_];
    const ChunkFactors& factors = spans_.factors[(first_number_ + chunk) * args_.shape.value_heads + head_];
    const uint32_t in_group = KeyTile{SharedAddress(&stage.convolved)}.At(threadIdx.x / 16, threadIdx.x % 16);
#pragma unroll
    for (int group = 0; group < 2 * kChunkTokens / 8; ++group) {
      CopyAsync16(in_group + group * KeyTile::kGroupBytes,
                  reinterpret_cast<const uint4*>(&keys) + group * kThreads + threadIdx.x);
    }
    // A warp copies a row of blocks, and a lane a row of one of a block's four matrices.
#pragma unroll
    for (int col = 0; col < kBlocksAcross; ++col) {
      const uint32_t at = Swizzled(16 * warp() + lane() % 16, 2 * col + lane() / 16);
      const int from = BlockAt(warp(), min(col, warp())) * kWarpSize + lane();
      CopyAsync16(SharedAddress(stage.scores) + at, reinterpret_cast<const uint4*>(factors.scores) + from,
                  col <= warp());
      if (!kDelta) continue;
      CopyAsync16(SharedAddress(stage.inverse) + at, reinterpret_cast<const uint4*>(factors.inverse) + from,
                  col <= warp());
    }
    if (warp() == kBlocksAcross - 1) {
      CopyAsync16(SharedAddress(&stage.decays) + 16 * lane(), reinterpret_cast<const uint4*>(&factors.decays) + lane());
    }
#pragma unroll
    for (int i = 0; i < kValueRows; i += kThreads / 8) {
      const int row = i + threadIdx.x / 8;
      if (row >= kValueRows) continue;
      const Bf16* from = run_.InputAt(chunk * kChunkTokens + row - (kMostTaps - 1), place_);
      CopyAsync16(SharedAddress(stage.values) + Swizzled(row, threadIdx.x % 8), from != nullptr ? from : keys.keys[0],
                  from != nullptr);
    }
    CommitCopies();
  }

  __device__ __forceinline__ void Convolve(const Stage& stage, ByToken& v) const {
#pragma unroll
    for (int step = 0; step < kBlocksAcross; ++step) {
      // For a thread's tokens t and t + 1, these have the inputs of t - 3 and t - 2, t - 2 and t - 1, and their own.
      uint32_t pairs[3][4];
#pragma unroll
      for (int i = 0; i < 3; ++i) {
        const int row = lane() / 16 * 8 + lane() % 8 + (i == 2 ? 3 : i);
        LoadMatricesTransposed(pairs[i], SharedAddress(stage.values) + 16 * step * kTileRowBytes +
                                             Swizzled(row, 2 * warp() + lane() / 8 % 2));
      }
#pragma unroll
      for (int m = 0; m < 4; ++m) {
        const float x[] = {LowHalf(pairs[0][m]), LowHalf(pairs[1][m]), HighHalf(pairs[1][m]), LowHalf(pairs[2][m]),
                           HighHalf(pairs[2][m])};
        const float4& w = taps_[m % 2];
#pragma unroll
        for (int i = 0; i < 2; ++i) {
          v[8 * step + 2 * m + i] =
              Silu(fmaf(w.w, x[i + 3], fmaf(w.z, x[i + 2], fmaf(w.y, x[i + 1], fmaf(w.x, x[i], bias_[m % 2])))));
        }
      }
    }
  }

  // Starts sums = (or +=) left triangle^T.
  template <bool kAdds>
  __device__ __forceinline__ static void StartMixing(const Updates& left, const void* triangle, ByToken& sums) {
    const TileDescriptor<> right(SharedAddress(triangle));
    kAdds ? BeginWgmma(sums) : BeginOverwritingWgmma(sums);
    Wgmma<kAdds>(sums, left[0], right.At(0));
#pragma unroll
    for (int step = 1; step < kBlocksAcross; ++step) Wgmma(sums, left[step], right.At(step * 32));
    CommitWgmma();
  }

  __device__ __forceinline__ void Step(int chunk) {
    const Stage& stage = StageOf(chunk);
    uint32_t state[kChunkKeyDim / 16][4];
    ByToken recalled;
    ByToken y;
    ByToken u;
    PackLeft(state_, state);
    const KeyTile keys = {SharedAddress(stage.convolved.keys)};
    if (kDelta) StartScores(state, keys, recalled);
    StartScores(state, keys.From(kChunkTokens), y);
    Convolve(stage, u);
    Pin(u);
    WaitForWgmma<0>();
    Pin(y);

    Updates left;
    if constexpr (kDelta) {
      Pin(recalled);
      WithFactors(stage.decays.from_start, [&](int i, float factor) { u[i] = fmaf(-factor, recalled[i], u[i]); });
      PackLeft(u, left);
      StartMixing</*kAdds=*/false>(left, stage.inverse, u);
    }
    WithFactors(stage.decays.from_start,
                [&](int i, float factor) { y[i] = kDelta ? y[i] * factor : fmaf(y[i], factor, skip_ * u[i]); });
    const float decay = stage.decays.from_start[kChunkTokens - 1];
#pragma unroll
    for (float& value : state_) value *= decay;
    Pin(state_);
    Pin(y);
    if constexpr (kDelta) {
      WaitForWgmma<0>();
      Pin(u);
    }

    Updates decayed;
    PackLeft(u, left);
    WithFactors(stage.decays.to_end, [&](int i, float factor) { u[i] *= factor; });
    PackLeft(u, decayed);
    StartMixing</*kAdds=*/true>(left, stage.scores, y);
    StartValues(decayed, keys, state_);
    Fetch(chunk + kStages - 1);
    WriteOutput(chunk - 1);
    WaitForWgmma<0>();
    Pin(y);
    Pin(state_);
#pragma unroll
    for (int j = 0; j < kChunkTokens / 8; ++j) {
      StoreTransposed(SharedAddress(memory_.y[chunk & 1][8 * j]) + Swizzled(lane() % 8, 2 * warp() + lane() / 8 % 2),
                      PackBf16(y[4 * j], y[4 * j + 1]), PackBf16(y[4 * j + 2], y[4 * j + 3]));
    }
  }

  // A barrier must have come since the chunk's Step.
  __device__ __forceinline__ void WriteOutput(int chunk) const {
    const char* y = reinterpret_cast<const char*>(memory_.y[chunk & 1]);
    Bf16* out = static_cast<Bf16*>(args_.out.data) + head_ * args_.shape.value_dim + first_column_;
#pragma unroll
    for (int i = 0; i < kChunkTokens; i += kThreads / 8) {
      const int row = i + threadIdx.x / 8;
      const int token = chunk * kChunkTokens + row;
      const uint4 values = *reinterpret_cast<const uint4*>(y + Swizzled(row, threadIdx.x % 8));
      if (token < run_.position || token >= run_.end()) continue;
      reinterpret_cast<uint4*>(out + run_.RowOf(token) * args_.out.stride)[threadIdx.x % 8] = values;
    }
  }

  const PagedRun& run_;
  const RecurrenceArgs& args_;
  const ChunkedSpans& spans_;
  int head_;
  int key_head_;
  int first_column_;
  int first_number_;  // That of the sequence's page 0, had the span reached back so far.
  InputPlace place_;  // Of the eight values of each token that this thread copies.
  float skip_;
  Memory& memory_;
  float4 taps_[2];  // For each of the thread's two columns.
  float bias_[2];
  float state_[kChunkKeyDim / 2];
};

template <bool kDelta>
__global__ void __launch_bounds__(kThreads, 1)
    ScanKernel(const __grid_constant__ AttentionRows rows, const __grid_constant__ RecurrenceArgs args,
               const __grid_constant__ ChunkedSpans spans) {
  extern __shared__ __align__(1024) char scan_memory[];
  LaunchDependents();
  const int column = blockIdx.x * kScanValues;
  const int head = column / args.shape.value_dim;
  PagedRun run(RunOfSpan(rows, spans.pages.first_span + blockIdx.y), args);
  run.ReadCount(head);
  Scanner<kDelta>(run, spans, head, column % args.shape.value_dim, *reinterpret_cast<Memory*>(scan_memory)).Run();
}

}  // namespace

bool FitsChunks(const RecurrenceArgs& args) {
  const RecurrentShape& shape = args.shape;
  return shape.key_dim == kChunkKeyDim && shape.value_dim % kScanValues == 0 && shape.taps == kMostTaps &&
         HasWholeChunks(args.x) && HasWholeChunks(args.out) && HasWholeChunks(args.conv_bias) &&
         HasWholeChunks(args.conv_weight.Shaped(1, args.conv_weight.elements()));
}

// Many short spans have far more chunks than one long one. They are taken in batches, so that the scratch memory
// depends only on the step's rows.
void StepChunks(Context& context, const AttentionBatch& batch, const RecurrenceArgs& args) {
  constexpr int kSpareChunks = 64;
  const AttentionRows rows(batch);
  const RecurrentShape& shape = args.shape;
  const int room = rows.rows / kChunkTokens + kSpareChunks;
  Scratch scratch(context);
  ChunkedSpans spans = {.keys = scratch.Take<ChunkKeys>(int64_t{room} * shape.key_heads),
                        .factors = scratch.Take<ChunkFactors>(int64_t{room} * shape.value_heads)};
  for (int first = 0; first < rows.span_count; first += spans.pages.spans) {
    spans.pages = {first, 0, batch.spans[first].first_row};
    for (const PrefillSpan& span : batch.spans.subspan(first)) {
      const int chunks = spans.pages.FirstNumber(spans.pages.spans + 1, span.first_row + span.rows);
      if (chunks > room) break;
      spans.chunks = chunks;
      ++spans.pages.spans;
    }
    PrepareChunks(context, rows, args, spans);
    Launch(context, "scan_chunks", shape.is_delta() ? ScanKernel<true> : ScanKernel<false>,
           {{Blocks(shape.value_width(), kScanValues), Blocks(spans.pages.spans)}, kThreads, sizeof(Memory)}, rows,
           args, spans);
  }
}

}  // namespace moiety::cuda
