// ScanChunks on Hopper, from the steps of recurrent/scan.cuh.
//
// A block's three warpgroups meet at one barrier for each chunk. While the first multiplies for a chunk, the second
// convolves the next one's values and fetches the one after that, and the third writes the outputs of the one before.
//
// The delta rule's norm needs both halves of a head. Their blocks form a cluster, and exchange sums of squares.
#include "kernels/cuda/common/cluster.cuh"
#include "kernels/cuda/common/recurrent/scan.cuh"
#include "kernels/cuda/sm90/mailbox.cuh"

namespace moiety::cuda::sm90 {
namespace {

constexpr int kThreads = 3 * kWarpgroupSize;
constexpr int kStages = 3;

// The numbers of named barriers.
constexpr int kChunkBarrier = 1;
constexpr int kFeederBarrier = 2;

// Each pair alternates from chunk to chunk.
struct Memory {
  ScanStage stages[kStages];
  ValueTile values[2];
  ValueTile y[2];
  float other_squares[2][kChunkTokens];
  Barrier squares_came[2];

  __device__ ScanStage& StageOf(int chunk) { return stages[static_cast<unsigned>(chunk + kStages) % kStages]; }
};

// Every warpgroup calls this before each chunk, and once after the last.
__device__ __forceinline__ void SyncChunk() {
  __syncwarp();
  asm volatile("bar.sync %0, %1;" ::"n"(kChunkBarrier), "n"(kThreads) : "memory");
}

template <bool kDelta>
__device__ __forceinline__ void Feed(const ScanTask& task, const ChunkedSpans& spans, Memory& memory) {
  const ChunkLoader<kDelta> loader(task, spans);
  const auto fetch = [&](int chunk) {
    if (chunk >= task.first_chunk && chunk <= task.last_chunk) loader.FetchFactors(chunk, memory.StageOf(chunk));
    if (chunk < task.last_chunk) loader.FetchInputs(chunk + 1, memory.StageOf(chunk));
    CommitCopies();
  };
  const ChunkConvolution convolution = loader.LoadConvolution();
  WaitForInputs();
#pragma unroll 1
  for (int chunk = task.first_chunk - 1; chunk < task.first_chunk + kStages - 1; ++chunk) fetch(chunk);
  WaitForCopies<kStages - 1>();
  SyncWarpgroup<kFeederBarrier>();
#pragma unroll 1
  for (int chunk = task.first_chunk; chunk <= task.last_chunk; ++chunk) {
    loader.Convolve(convolution, memory.StageOf(chunk - 1), memory.values[chunk % 2]);
    WaitForCopies<kStages - 2>();
    FenceAsyncProxy();
    SyncChunk();
    fetch(chunk + kStages - 1);
  }
  SyncChunk();
}

template <bool kDelta>
__device__ __forceinline__ void Scan(const ScanTask& task, Memory& memory) {
  Scanner<kDelta> scanner(task);
  WaitForInputs();
#pragma unroll 1
  for (int chunk = task.first_chunk; chunk <= task.last_chunk; ++chunk) {
    scanner.Advance(chunk, memory.StageOf(chunk), memory.values[chunk % 2], memory.y[chunk % 2], [] { SyncChunk(); });
  }
  SyncChunk();
}

template <bool kDelta>
class Finisher {
 public:
  __device__ Finisher(const ScanTask& task, Memory& memory)
      : task_(task), run_(task.run), args_(run_.args), column_(task.OwnColumn()), memory_(memory) {}

  __device__ __forceinline__ void Run() {
    Chunk weights = {};
    if (kDelta) LoadChunk(static_cast<const float*>(args_.norm.data) + column_, true, kChunk, weights);
    const int gate_column = args_.shape.GateColumn(task_.head) + column_;
    const auto load_gates = [&](int chunk, OwnRows& z) {
#pragma unroll
      for (int t = 0; kDelta && t < kOwnTokens; ++t) {
        const int token = min(max(chunk * kChunkTokens + FirstOwnToken() + t, run_.position), run_.end() - 1);
        z[t] = __ldcg(reinterpret_cast<const uint4*>(run_.StepRow(token) + gate_column));
      }
    };
    WaitForInputs();
    OwnRows next = {};
    load_gates(task_.first_chunk, next);
    SyncChunk();
#pragma unroll 1
    for (int chunk = task_.first_chunk; chunk <= task_.last_chunk; ++chunk) {
      SyncChunk();
      OwnRows z;
      OwnRows y;
#pragma unroll
      for (int t = 0; t < kOwnTokens; ++t) z[t] = next[t];
      ReadOwnRows(memory_.y[chunk % 2], y);
      load_gates(chunk + 1, next);
      if (kDelta) Normalise(chunk - task_.first_chunk, weights, z, y);
      WriteOwnRows(task_, chunk, y);
    }
  }

 private:
  // The other block cannot run two chunks ahead, since it waits for this one's sums. So two buffers are enough.
  __device__ __forceinline__ void Normalise(int turn, const Chunk& weights, const OwnRows& z, OwnRows& y) const {
    float* others = memory_.other_squares[turn % 2] + FirstOwnToken();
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
    if (Lane() % kRowLanes < kOwnTokens) {
      Mailbox(1 - blockIdx.x % 2, came).Send(others + Lane() % kRowLanes, sent);
    }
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

  const ScanTask& task_;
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
  const ScanTask task(rows, args, spans);
  if constexpr (kDelta) {
    if (threadIdx.x < 2) memory.squares_came[threadIdx.x].Init(1);
    asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
    SyncCluster();
  }
  const int warpgroup = __shfl_sync(kAllLanes, threadIdx.x / kWarpgroupSize, 0);
  if (warpgroup == 0) {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 232;");
    Scan<kDelta>(task, memory);
  } else {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 136;");
    warpgroup == 1 ? Feed<kDelta>(task, spans, memory) : Finisher<kDelta>(task, memory).Run();
  }
  if (kDelta) SyncCluster();  // Neither block may end while the other still sends to it.
}

}  // namespace

void ScanChunks(Context& context, const AttentionRows& rows, const RecurrenceArgs& args, const ChunkedSpans& spans) {
  const bool delta = args.shape.is_delta();
  Launch(context, "scan_chunks", delta ? ScanKernel<true> : ScanKernel<false>,
         {ScanGrid(args, spans), kThreads, sizeof(Memory), {delta ? 2U : 1U}}, rows, args, spans);
}

}  // namespace moiety::cuda::sm90
