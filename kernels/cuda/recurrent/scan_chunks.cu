// The part of the chunked recurrence that carries the state from chunk to chunk (see chunked.cuh), with wgmma.
//
// A block takes 64 columns of one head's S through a span. Its three warpgroups meet at one barrier for each chunk.
// While the Scanner multiplies for a chunk, the Feeder convolves the next one's values and fetches the one after that,
// and the Finisher writes the outputs of the one before.
//
// The delta rule's norm needs both halves of a head. Their blocks form a cluster, and exchange sums of squares.
#include "kernels/cuda/attention/warpgroup.cuh"
#include "kernels/cuda/cluster.cuh"
#include "kernels/cuda/recurrent/chunked.cuh"

namespace moiety::cuda::inline MOIETY_TIER {
namespace {

constexpr int kThreads = 3 * kWarpgroupSize;
constexpr int kStages = 3;
constexpr int kValueRows = kChunkTokens + kMostTaps - 1;
constexpr int kDeltaValueDim = 2 * kScanValues;

// The Feeder's and the Finisher's threads each take eight columns of a few consecutive tokens.
constexpr int kRowLanes = kScanValues / kChunk;
constexpr int kOwnTokens = kChunkTokens * kRowLanes / kWarpgroupSize;

// The numbers of named barriers.
constexpr int kChunkBarrier = 1;
constexpr int kFeederBarrier = 2;

using KeyTile = GroupedTile<kChunkKeyDim>;

// All tiles are swizzled as in hopper.cuh.
struct alignas(1024) Stage {
  ChunkKeys convolved;  // As KeyTiles.
  Bf16 scores[kChunkTokens][kChunkTokens];
  Bf16 inverse[kChunkTokens][kChunkTokens];
  uint4 next_inputs[kValueRows][kRowLanes];  // The next chunk's values before the convolution. Not swizzled.
  ChunkDecays decays;
};

// Each pair alternates from chunk to chunk.
struct Memory {
  Stage stages[kStages];
  Bf16 values[2][kChunkTokens][kScanValues];
  Bf16 y[2][kChunkTokens][kScanValues];
  float other_squares[2][kChunkTokens];
  Barrier squares_came[2];

  __device__ Stage& StageOf(int chunk) { return stages[static_cast<unsigned>(chunk + kStages) % kStages]; }
};

// What a block computes.
struct Task {
  PagedRun run;
  int head;
  int first_column;
  int first_chunk;
  int last_chunk;
};

__device__ __forceinline__ int GroupThread() { return threadIdx.x % kWarpgroupSize; }
__device__ __forceinline__ int GroupWarp() { return GroupThread() / kWarpSize; }
__device__ __forceinline__ int Lane() { return threadIdx.x % kWarpSize; }

// Every warpgroup calls this before each chunk, and once after the last.
__device__ __forceinline__ void SyncChunk() {
  __syncwarp();
  asm volatile("bar.sync %0, %1;" ::"n"(kChunkBarrier), "n"(kThreads) : "memory");
}

template <bool kDelta>
class Feeder {
 public:
  __device__ Feeder(const Task& task, const ChunkedSpans& spans, Memory& memory)
      : task_(task),
        run_(task.run),
        shape_(run_.args.shape),
        place_(PlaceOf(shape_, task.head, Input::kValue)),
        memory_(memory) {
    // The number that the sequence's page 0 would have, had the span reached back so far.
    const int64_t number = spans.pages.FirstNumber(blockIdx.y, run_.first_row) - run_.source_page();
    keys_ = spans.keys + number * shape_.key_heads + task.head / shape_.group();
    factors_ = spans.factors + number * shape_.value_heads + task.head;
    place_.column += task.first_column + Lane() % kRowLanes * kChunk;
    place_.channel += task.first_column + Lane() % kRowLanes * kChunk;
  }

  __device__ __forceinline__ void Run() {
    const ChunkConvolution convolution(run_.args, place_.channel);
    WaitForInputs();
#pragma unroll 1
    for (int chunk = task_.first_chunk - 1; chunk < task_.first_chunk + kStages - 1; ++chunk) Fetch(chunk);
    WaitForCopies<kStages - 1>();
    SyncWarpgroup<kFeederBarrier>();
#pragma unroll 1
    for (int chunk = task_.first_chunk; chunk <= task_.last_chunk; ++chunk) {
      Convolve(convolution, chunk);
      WaitForCopies<kStages - 2>();
      FenceAsyncProxy();
      SyncChunk();
      Fetch(chunk + kStages - 1);
    }
    SyncChunk();
  }

 private:
  __device__ __forceinline__ void Fetch(int chunk) const {
    if (chunk >= task_.first_chunk && chunk <= task_.last_chunk) FetchFactors(chunk, memory_.StageOf(chunk));
    if (chunk < task_.last_chunk) FetchInputs(chunk + 1, memory_.StageOf(chunk));
    CommitCopies();
  }

  __device__ __forceinline__ void FetchFactors(int chunk, Stage& stage) const {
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

  __device__ __forceinline__ void FetchInputs(int chunk, Stage& stage) const {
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

  __device__ __forceinline__ void Convolve(const ChunkConvolution& convolution, int chunk) const {
    const int first = GroupThread() / kRowLanes * kOwnTokens;
    const Stage& stage = memory_.StageOf(chunk - 1);
    uint4 inputs[kOwnTokens + kMostTaps - 1];
#pragma unroll
    for (int t = 0; t < kOwnTokens + kMostTaps - 1; ++t) inputs[t] = stage.next_inputs[first + t][Lane() % kRowLanes];
#pragma unroll
    for (int t = 0; t < kOwnTokens; ++t) {
      Chunk values;
      convolution.Apply(inputs + t, values);
      StoreShared(SharedAddress(memory_.values[chunk % 2]) + Swizzled(first + t, Lane() % kRowLanes), Pack8(values));
    }
  }

  const Task& task_;
  const PagedRun& run_;
  const RecurrentShape& shape_;
  InputPlace place_;  // Of this thread's columns.
  Memory& memory_;
  const ChunkKeys* keys_;
  const ChunkFactors* factors_;
};

// Computes every formula transposed. So S^T stays in registers as F32 sums, each result is laid out as the left operand
// of the next product, and all right operands come straight from PrepareChunks.
template <bool kDelta>
class Scanner {
 public:
  __device__ Scanner(const Task& task, Memory& memory)
      : task_(task), run_(task.run), skip_(kDelta ? 0.0F : ValueOf(run_.args.skip, task.head)), memory_(memory) {}

  __device__ __forceinline__ void Run() {
    if (run_.source != nullptr) {
#pragma unroll
      for (int i = 0; i < kChunkKeyDim / 2; i += 2) {
        const float2 pair = __ldcg(reinterpret_cast<const float2*>(OwnPart(run_.source) + OffsetOf(i)));
        state_[i] = pair.x, state_[i + 1] = pair.y;
      }
    }
    WaitForInputs();
#pragma unroll 1
    for (int chunk = task_.first_chunk; chunk <= task_.last_chunk; ++chunk) {
      const int id = chunk >= run_.first_page() ? run_.PageId(chunk) : -1;
      Step(chunk);
      if (id < 0) continue;
      float* to = OwnPart(run_.PageOfId(id));
#pragma unroll
      for (int i = 0; i < kChunkKeyDim / 2; i += 2) {
        *reinterpret_cast<float2*>(to + OffsetOf(i)) = {state_[i], state_[i + 1]};
      }
    }
    SyncChunk();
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
    const Stage& stage = memory_.StageOf(chunk);
    const KeyTile keys = {SharedAddress(stage.convolved.keys)};
    uint32_t state[kChunkKeyDim / 16][4];
    PackLeft(state_, state);
    SyncChunk();
    const float decay = stage.decays.from_start[kChunkTokens - 1];
    Updates left;
#pragma unroll
    for (int step = 0; step < kBlocksAcross; ++step) {
      LoadMatricesTransposed(left[step], SharedAddress(memory_.values[chunk % 2][16 * step]) +
                                             Swizzled(Lane() / 16 * 8 + Lane() % 8, 2 * GroupWarp() + Lane() / 8 % 2));
    }
    ByToken u;
    ByToken y;
    if (kDelta) StartScores(state, keys, u);
    StartScores(state, keys.From(kChunkTokens), y);

    if constexpr (kDelta) {
      WaitForWgmma<1>();
      Pin(u);
      WithFactors(stage.decays.from_start,
                  [&](int i, float factor) { u[i] = fmaf(-factor, u[i], ElementOf(left, i)); });
      PackLeft(u, left);
      StartMixing</*kAdds=*/false>(left, stage.inverse, u);
    }
    WaitForWgmma<kDelta ? 1 : 0>();
#pragma unroll
    for (float& value : state_) value *= decay;
    Pin(state_);
    Pin(y);
    WithFactors(stage.decays.from_start, [&](int i, float factor) {
      y[i] = kDelta ? y[i] * factor : fmaf(y[i], factor, skip_ * ElementOf(left, i));
    });
    Pin(y);
    if constexpr (kDelta) {
      WaitForWgmma<0>();
      Pin(u);
      PackLeft(u, left);
    }

    StartMixing</*kAdds=*/true>(left, stage.scores, y);
    Updates decayed;
    WithFactors(stage.decays.to_end,
                [&](int i, float factor) { u[i] = factor * (kDelta ? u[i] : ElementOf(left, i)); });
    PackLeft(u, decayed);
    StartValues(decayed, keys, state_);
    WaitForWgmma<1>();
    Pin(y);
#pragma unroll
    for (int j = 0; j < kChunkTokens / 8; ++j) {
      StoreTransposed(
          SharedAddress(memory_.y[chunk % 2][8 * j]) + Swizzled(Lane() % 8, 2 * GroupWarp() + Lane() / 8 % 2),
          PackBf16(y[4 * j], y[4 * j + 1]), PackBf16(y[4 * j + 2], y[4 * j + 3]));
    }
    WaitForWgmma<0>();
    Pin(state_);
  }

  const Task& task_;
  const PagedRun& run_;
  float skip_;
  Memory& memory_;
  float state_[kChunkKeyDim / 2] = {};
};

// Writes a float to the other block of the cluster, and counts its bytes on that block's `barrier`.
__device__ __forceinline__ void SendToOtherBlock(float value, const float* to, const Barrier& barrier) {
  asm volatile(
      "{\n.reg .b32 to, barrier;\nmapa.shared::cluster.u32 to, %1, %3;\nmapa.shared::cluster.u32 barrier, %2, %3;\n"
      "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.b32 [to], %0, [barrier];\n}" ::"r"(
          __float_as_uint(value)),
      "r"(SharedAddress(to)), "r"(barrier.address()), "r"(1 - blockIdx.x % 2)
      : "memory");
}

template <bool kDelta>
class Finisher {
 public:
  __device__ Finisher(const Task& task, Memory& memory)
      : task_(task),
        run_(task.run),
        args_(run_.args),
        column_(task.first_column + Lane() % kRowLanes * kChunk),
        memory_(memory) {}

  __device__ __forceinline__ void Run() {
    Chunk weights = {};
    if (kDelta) LoadChunk(static_cast<const float*>(args_.norm.data) + column_, true, kChunk, weights);
    const int gate_column = args_.shape.GateColumn(task_.head) + column_;
    const auto load_gates = [&](int chunk, Rows& z) {
#pragma unroll
      for (int t = 0; kDelta && t < kOwnTokens; ++t) {
        const int token = min(max(chunk * kChunkTokens + FirstOwn() + t, run_.position), run_.end() - 1);
        z[t] = __ldcg(reinterpret_cast<const uint4*>(run_.StepRow(token) + gate_column));
      }
    };
    WaitForInputs();
    Rows next = {};
    load_gates(task_.first_chunk, next);
    SyncChunk();
#pragma unroll 1
    for (int chunk = task_.first_chunk; chunk <= task_.last_chunk; ++chunk) {
      SyncChunk();
      Rows z;
      Rows y;
#pragma unroll
      for (int t = 0; t < kOwnTokens; ++t) {
        z[t] = next[t];
        y[t] = *reinterpret_cast<const uint4*>(reinterpret_cast<const char*>(memory_.y[chunk % 2]) +
                                               Swizzled(FirstOwn() + t, Lane() % kRowLanes));
      }
      load_gates(chunk + 1, next);
      if (kDelta) ApplyGatedNorm(chunk - task_.first_chunk, weights, z, y);
      const int first = chunk * kChunkTokens + FirstOwn();
      Bf16* out = static_cast<Bf16*>(args_.out.data) + run_.RowOf(first) * args_.out.stride +
                  task_.head * args_.shape.value_dim + column_;
#pragma unroll
      for (int t = 0; t < kOwnTokens; ++t, out += args_.out.stride) {
        if (first + t >= run_.position && first + t < run_.end()) *reinterpret_cast<uint4*>(out) = y[t];
      }
    }
  }

 private:
  using Rows = uint4[kOwnTokens];

  __device__ static int FirstOwn() { return GroupThread() / kRowLanes * kOwnTokens; }

  // The other block cannot run two chunks ahead, since it waits for this one's sums. So two buffers are enough.
  __device__ __forceinline__ void ApplyGatedNorm(int turn, const Chunk& weights, const Rows& z, Rows& y) const {
    float* others = memory_.other_squares[turn % 2] + FirstOwn();
    Barrier& came = memory_.squares_came[turn % 2];
    if (GroupThread() == 0) came.ArriveExpecting(kChunkTokens * sizeof(float));
    Chunk values[kOwnTokens];
    float squares[kOwnTokens] = {};
    float sent = 0;
#pragma unroll
    for (int t = 0; t < kOwnTokens; ++t) {
      Unpack8(y[t], values[t]);
#pragma unroll
      for (const float value : values[t]) squares[t] = fmaf(value, value, squares[t]);
      squares[t] = WarpSum<kRowLanes>(squares[t]);
      if (Lane() % kRowLanes == t) sent = squares[t];
    }
    if (Lane() % kRowLanes < kOwnTokens) SendToOtherBlock(sent, others + Lane() % kRowLanes, came);
#pragma unroll
    for (int t = 0; t < kOwnTokens; ++t) {
      Chunk gates;
      Unpack8(z[t], gates);
#pragma unroll
      for (int i = 0; i < kChunk; ++i) values[t][i] *= weights[i] * Silu(gates[i]);
      Pin(values[t]);
    }
    came.Wait(turn / 2 % 2);
#pragma unroll
    for (int t = 0; t < kOwnTokens; ++t) {
      const float factor = rsqrtf((squares[t] + others[t]) * (1.0F / kDeltaValueDim) + args_.eps);
#pragma unroll
      for (float& value : values[t]) value *= factor;
      y[t] = Pack8(values[t]);
    }
  }

  const Task& task_;
  const PagedRun& run_;
  const RecurrenceArgs& args_;
  int column_;  // This thread's first, within the head.
  Memory& memory_;
};

template <bool kDelta>
__global__ void __launch_bounds__(kThreads, 1)
    ScanKernel(const __grid_constant__ AttentionRows rows, const __grid_constant__ RecurrenceArgs args,
               const __grid_constant__ ChunkedSpans spans) {
  extern __shared__ __align__(1024) char scan_memory[];
  auto& memory = *reinterpret_cast<Memory*>(scan_memory);
  LaunchDependents();
  const int column = blockIdx.x * kScanValues;
  const int head = column / args.shape.value_dim;
  PagedRun run(RunOfSpan(rows, spans.pages.first_span + blockIdx.y), args);
  run.ReadCount(head);
  const Task task = {run, head, column % args.shape.value_dim,
                     __shfl_sync(kAllLanes, max(run.first() / kChunkTokens, run.source_page()), 0),
                     __shfl_sync(kAllLanes, run.last_page(), 0)};
  if constexpr (kDelta) {
    if (threadIdx.x < 2) memory.squares_came[threadIdx.x].Init(1);
    asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
    SyncCluster();
  }
  const int warpgroup = __shfl_sync(kAllLanes, threadIdx.x / kWarpgroupSize, 0);
  if (warpgroup == 0) {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 232;");
    Scanner<kDelta>(task, memory).Run();
  } else {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 136;");
    warpgroup == 1 ? Feeder<kDelta>(task, spans, memory).Run() : Finisher<kDelta>(task, memory).Run();
  }
  if (kDelta) SyncCluster();  // Neither block may end while the other still sends to it.
}

}  // namespace

bool FitsChunks(const RecurrenceArgs& args) {
  const RecurrentShape& shape = args.shape;
  return shape.key_dim == kChunkKeyDim && shape.taps == kMostTaps &&
         (shape.is_delta() ? shape.value_dim == kDeltaValueDim : shape.value_dim % kScanValues == 0) &&
         HasWholeChunks(args.x) && HasWholeChunks(args.out) && HasWholeChunks(args.conv_bias) &&
         HasWholeChunks(args.norm) && HasWholeChunks(args.conv_weight.Shaped(1, args.conv_weight.elements()));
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
           {{Blocks(shape.value_width(), kScanValues), Blocks(spans.pages.spans)},
            kThreads,
            sizeof(Memory),
            {shape.is_delta() ? 2U : 1U}},
           rows, args, spans);
  }
}

}  // namespace moiety::cuda::inline MOIETY_TIER
