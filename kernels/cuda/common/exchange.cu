// Backend::Dispatch and Backend::Combine on a GPU. Blocks with the same blockIdx.x take one row, and each of their
// threads takes eight of its columns. A token keeps its row number in every buffer, so nothing is counted or sorted.
//
// Neither kernel waits for another GPU. The caller puts barriers between them and the other ranks' work.
#include "kernels/cuda/common/chunks.cuh"
#include "kernels/cuda/common/ops.h"
#include "kernels/exchange_args.h"

namespace moiety::cuda::MOIETY_TIER {
namespace {

constexpr int kThreads = 128;

// A row of one holder's buffer, given the first holder's.
template <typename T>
__device__ T* RowOf(const View& first, int64_t row, int64_t holder_offset = 0) {
  return reinterpret_cast<T*>(static_cast<char*>(first.data) + holder_offset) + row * first.stride;
}

// The holder of route j, or -1 if it has none. With `once`, also -1 if an earlier route has the same holder.
__device__ int HolderOfRoute(const ExpertHolders& holders, const int32_t* slots, int j, bool once) {
  const int holder = holders.Of(slots[j]);
  const int first = holders.first_slot + holder * holders.slots_each;
  bool repeated = false;
  for (int i = 0; once && i < j; ++i) repeated |= slots[i] >= first && slots[i] < first + holders.slots_each;
  return repeated ? -1 : holder;
}

__device__ void DispatchRoutes(const DispatchArgs& args, int64_t row) {
  const Tokens& tokens = args.tokens;
  const int k = static_cast<int>(args.inbox.routes.slots.cols);
  const bool padding = row >= tokens.x.rows;
  for (int i = threadIdx.x; i < args.holders.count * k; i += kThreads) {
    const int64_t offset = i / k * args.holders.stride_bytes;
    const int j = i % k;
    const int32_t slot = padding ? -1 : RowOf<int32_t>(tokens.routes.slots, row)[j];
    const float weight = padding ? 0 : RowOf<float>(tokens.routes.weights, row)[j];
    const int32_t adapter = padding ? -1 : *RowOf<int32_t>(tokens.adapters, row);
    RowOf<int32_t>(args.inbox.routes.slots, row, offset)[j] = slot;
    RowOf<float>(args.inbox.routes.weights, row, offset)[j] = weight;
    if (j == 0) *RowOf<int32_t>(args.inbox.adapters, row, offset) = adapter;
  }
}

__global__ void __launch_bounds__(kThreads) DispatchKernel(const __grid_constant__ DispatchArgs args, bool whole) {
  LaunchDependents();
  const int64_t row = blockIdx.x;
  const int col = (blockIdx.y * kThreads + threadIdx.x) * kChunk;
  const int count = static_cast<int>(args.inbox.x.cols) - col;
  const int k = static_cast<int>(args.inbox.routes.slots.cols);
  WaitForInputs();
  if (row < args.tokens.x.rows) {
    Chunk values = {};
    if (count > 0) LoadChunk(RowOf<Bf16>(args.tokens.x, row) + col, whole, count, values);
    const int32_t* slots = RowOf<int32_t>(args.tokens.routes.slots, row);
    for (int base = 0; base < k; base += kWarpSize) {
      const int j = base + threadIdx.x % kWarpSize;
      const int mine = j < k ? HolderOfRoute(args.holders, slots, j, /*once=*/true) : -1;
      for (unsigned left = __ballot_sync(kAllLanes, mine >= 0); left != 0; left &= left - 1) {
        const int64_t offset = __shfl_sync(kAllLanes, mine, __ffs(left) - 1) * args.holders.stride_bytes;
        if (count > 0) StoreChunk(RowOf<Bf16>(args.inbox.x, row, offset) + col, whole, count, values);
      }
    }
  }
  if (blockIdx.y == 0) DispatchRoutes(args, row);
}

template <bool kWhole>
__global__ void __launch_bounds__(kThreads) CombineResultsKernel(const __grid_constant__ CombineArgs args) {
  constexpr int kLoads = 4;  // In flight at once, since each may cross to another GPU.
  LaunchDependents();
  const int col = (blockIdx.y * kThreads + threadIdx.x) * kChunk;
  const int count = static_cast<int>(args.out.cols) - col;
  const int k = static_cast<int>(args.slots.cols);
  const bool sums = args.out.rows == args.slots.rows;
  const int64_t token = sums ? blockIdx.x : blockIdx.x / k;
  const int begin = sums ? 0 : blockIdx.x % k;
  const int end = sums ? k : begin + 1;
  const int32_t* slots = RowOf<int32_t>(args.slots, token);
  WaitForInputs();

  Chunk total = {};
  for (int base = begin; base < end; base += kWarpSize) {
    const int j = base + threadIdx.x % kWarpSize;
    const int mine = j < end ? HolderOfRoute(args.holders, slots, j, !args.each_route) : -1;
    const bool packed = args.places.data != nullptr && mine >= 0;
    const int place = packed ? RowOf<int32_t>(args.places, token)[mine] : static_cast<int>(token);
    for (unsigned left = __ballot_sync(kAllLanes, mine >= 0); left != 0;) {
      Chunk terms[kLoads] = {};
#pragma unroll
      for (Chunk& term : terms) {
        const int lane = __ffs(left) - 1;
        const int64_t offset = __shfl_sync(kAllLanes, mine, max(lane, 0)) * args.holders.stride_bytes;
        const int64_t first_row = __shfl_sync(kAllLanes, place, max(lane, 0));
        const int64_t row = args.each_route ? first_row * k + base + lane : first_row;
        if (left != 0 && count > 0) LoadChunk(RowOf<Bf16>(args.results, row, offset) + col, kWhole, count, term);
        left &= left - 1;
      }
#pragma unroll
      for (const Chunk& term : terms) {
#pragma unroll
        for (int i = 0; i < kChunk; ++i) total[i] += term[i];
      }
    }
  }
  if (count > 0) StoreChunk(RowOf<Bf16>(args.out, blockIdx.x) + col, kWhole, count, total);
}

LaunchShape BlocksOver(const View& view) {
  return {{Blocks(view.rows), std::max(Blocks(view.cols, kThreads * kChunk), 1U)}, kThreads};
}

}  // namespace

void Dispatch(Context& context, const DispatchArgs& args) {
  Launch(context, "dispatch", DispatchKernel, BlocksOver(args.inbox.x), args,
         HasWholeChunks(args.tokens.x) && HasWholeChunks(args.inbox.x));
}

void Combine(Context& context, const CombineArgs& args) {
  const bool whole = HasWholeChunks(args.results) && HasWholeChunks(args.out);
  Launch(context, "combine results", whole ? CombineResultsKernel<true> : CombineResultsKernel<false>,
         BlocksOver(args.out), args);
}

}  // namespace moiety::cuda::MOIETY_TIER
