// ScanChunks in the portable tier, from the steps of recurrent/scan.cuh. Shared memory holds only one chunk, so a block
// is one warpgroup, which does the steps in turn. It leaves y in args.out, for ApplyGatedNorm.
#include "kernels/cuda/common/recurrent/scan.cuh"

namespace moiety::cuda::portable {

namespace {

struct Memory {
  ScanStage stage;
  ValueTile values;
  ValueTile y;
};

template <bool kDelta>
__global__ void __launch_bounds__(kWarpgroupSize, 2)
    ScanKernel(const __grid_constant__ AttentionRows rows, const __grid_constant__ RecurrenceArgs args,
               const __grid_constant__ ChunkedSpans spans) {
  extern __shared__ __align__(1024) char scan_memory[];
  auto& memory = *reinterpret_cast<Memory*>(scan_memory);
  const ScanTask task(rows, args, spans);
  const ChunkLoader<kDelta> loader(task, spans);
  loader.FetchInputs(task.first_chunk, memory.stage);
  CommitCopies();
  Scanner<kDelta> scanner(task);
#pragma unroll 1
  for (int chunk = task.first_chunk; chunk <= task.last_chunk; ++chunk) {
    loader.FetchFactors(chunk, memory.stage);
    CommitCopies();
    const ChunkConvolution convolution =
        loader.LoadConvolution();  // Again each time, to spare the product's registers.
    WaitForCopies<1>();
    __syncthreads();
    loader.Convolve(convolution, memory.stage, memory.values);
    scanner.Advance(chunk, memory.stage, memory.values, memory.y, [&] {
      WaitForCopies<0>();
      __syncthreads();
      if (chunk < task.last_chunk) loader.FetchInputs(chunk + 1, memory.stage);
      CommitCopies();
    });
    __syncthreads();
    OwnRows y;
    ReadOwnRows(memory.y, y);
    WriteOwnRows(task, chunk, y);
  }
}

}  // namespace

void ScanChunks(Context& context, const AttentionRows& rows, const RecurrenceArgs& args, const ChunkedSpans& spans) {
  Launch(context, "scan_chunks", args.shape.is_delta() ? ScanKernel<true> : ScanKernel<false>,
         {ScanGrid(args, spans), kWarpgroupSize, sizeof(Memory)}, rows, args, spans);
}

}  // namespace moiety::cuda::portable
