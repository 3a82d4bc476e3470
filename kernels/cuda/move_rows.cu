// The operations of Backend that only move data: GatherRows, Pack, ScatterInts and ResolveTokens.
//
// Rows are copied with a thread for each 16 bytes. Pack is two kernels: PlaceRowsKernel gives each row its place in
// every rank's send buffer, and SpreadRowsKernel copies the rows there.
#include "kernels/cuda/chunks.cuh"
#include "kernels/cuda/ops.h"

namespace moiety::cuda {
namespace {

constexpr int kIndexThreads = 256;
constexpr int kPlaceThreads = 1024;

// The same memory as two-byte elements, so that one kernel copies rows of any type.
View AsHalfWords(const View& view) {
  const int64_t units = SizeOf(view.dtype) / 2;
  return {view.data, DType::kI16, view.rows, view.cols * units, view.stride * units};
}

// Copies one chunk of row `from_row` to `place`, or writes zeros there if `from_row` is negative.
__device__ void CopyChunk(const View& from, int64_t from_row, const View& to, ChunkPlace place, bool whole) {
  const uint16_t* source = static_cast<const uint16_t*>(from.data) + from_row * from.stride + place.col;
  uint16_t* target = static_cast<uint16_t*>(to.data) + place.row * to.stride + place.col;
  if (whole) {
    *reinterpret_cast<uint4*>(target) = from_row < 0 ? uint4{} : *reinterpret_cast<const uint4*>(source);
    return;
  }
  for (int i = 0; i < kChunk && place.col + i < to.cols; ++i) target[i] = from_row < 0 ? 0 : source[i];
}

__global__ void GatherRowsKernel(View from, const int32_t* rows, View out, bool whole) {
  LaunchDependents();
  const ChunkPlace place = PlaceOfThread(out.cols);
  WaitForInputs();
  if (place.row < out.rows) CopyChunk(from, rows[place.row], out, place, whole);
}

__global__ void SpreadRowsKernel(View from, const int32_t* places, int ranks, View out, bool whole) {
  LaunchDependents();
  const auto [row, col] = PlaceOfThread(from.cols);
  WaitForInputs();
  if (row >= from.rows) return;
  for (int rank = 0; rank < ranks; ++rank) {
    if (const int place = places[row * ranks + rank]; place >= 0) CopyChunk(from, row, out, {place, col}, whole);
  }
}

// A prefix count: returns how many earlier threads of the block have `flag` set, and adds the whole block's count to
// `total`.
__device__ int CountBefore(bool flag, int& total) {
  __shared__ int warp_counts[kPlaceThreads / kWarpSize];
  const int lane = threadIdx.x % kWarpSize;
  const int warp = threadIdx.x / kWarpSize;
  const unsigned flags = __ballot_sync(kAllLanes, flag);
  if (lane == 0) warp_counts[warp] = __popc(flags);
  __syncthreads();
  const int count = warp_counts[lane];
  __syncthreads();
  total += __reduce_add_sync(kAllLanes, count);
  return __reduce_add_sync(kAllLanes, lane < warp ? count : 0) + __popc(flags & ((1U << lane) - 1));
}

// Writes the routes and the adapter slot of `row` to the packed row `place`. A negative `row` marks the place as
// unused.
__device__ void PackRoutes(const PackArgs& args, int row, int64_t place) {
  const int64_t k = args.packed_routes.slots.cols;
  const auto* slots = static_cast<const int32_t*>(args.routes.slots.data);
  const auto* weights = static_cast<const float*>(args.routes.weights.data);
  for (int j = 0; j < k; ++j) {
    static_cast<int32_t*>(args.packed_routes.slots.data)[place * k + j] = row < 0 ? -1 : slots[row * k + j];
    static_cast<float*>(args.packed_routes.weights.data)[place * k + j] = row < 0 ? 0.0F : weights[row * k + j];
  }
  if (args.packed_adapters != nullptr) {
    args.packed_adapters[place] = row < 0 || args.adapters == nullptr ? -1 : args.adapters[row];
  }
}

// A block takes one destination rank, and numbers in order the rows that have a route to one of its expert slots.
__global__ void __launch_bounds__(kPlaceThreads) PlaceRowsKernel(PackArgs args) {
  LaunchDependents();
  WaitForInputs();
  const int rank = blockIdx.x;
  const int first_slot = rank * args.slots_per_rank;
  const int first_place = rank * args.capacity;
  const int64_t k = args.packed_routes.slots.cols;
  int count = 0;
  for (int first_row = 0; first_row < args.x.rows; first_row += kPlaceThreads) {
    const int row = first_row + threadIdx.x;
    bool goes = false;
    for (int j = 0; j < k && row < args.x.rows; ++j) {
      const int slot = static_cast<const int32_t*>(args.routes.slots.data)[row * k + j];
      goes |= slot >= first_slot && slot < first_slot + args.slots_per_rank;
    }
    const int base = first_place + count;
    const int place = base + CountBefore(goes, count);
    if (row < args.x.rows) static_cast<int32_t*>(args.places.data)[row * args.ranks + rank] = goes ? place : -1;
    if (goes) PackRoutes(args, row, place);
  }
  for (int i = count + threadIdx.x; i < args.capacity; i += kPlaceThreads) PackRoutes(args, -1, first_place + i);
  if (threadIdx.x == 0) args.counts[rank] = count;
}

__global__ void ScatterIntsKernel(const int32_t* updates, int64_t count, int32_t* to) {
  WaitForInputs();
  const int64_t i = static_cast<int64_t>(blockIdx.x) * kIndexThreads + threadIdx.x;
  if (i < count) to[updates[2 * i]] = updates[2 * i + 1];
  FinishBeforeDependents();
}

__global__ void ResolveTokensKernel(View tokens, const int32_t* sequences, const int32_t* last_tokens) {
  LaunchDependents();
  WaitForInputs();
  const int row = blockIdx.x * kIndexThreads + threadIdx.x;
  if (row >= tokens.rows) return;
  int32_t& token = static_cast<int32_t*>(tokens.data)[row * tokens.stride];
  const int sequence = sequences[row];
  if (token < 0 && sequence >= 0) token = last_tokens[sequence];
}

}  // namespace

void GatherRows(Context& context, View from, const int32_t* rows, View out) {
  from = AsHalfWords(from);
  out = AsHalfWords(out);
  Launch(context, "gather_rows", GatherRowsKernel, ThreadPerChunk(out.rows, out.cols), from, rows, out,
         HasWholeChunks(from) && HasWholeChunks(out));
}

void Pack(Context& context, const PackArgs& args) {
  Launch(context, "place_rows", PlaceRowsKernel, {Blocks(args.ranks), kPlaceThreads}, args);
  const View from = AsHalfWords(args.x);
  const View out = AsHalfWords(args.packed_x);
  Launch(context, "spread_rows", SpreadRowsKernel, ThreadPerChunk(from.rows, from.cols), from,
         args.places.as<int32_t>(), args.ranks, out, HasWholeChunks(from) && HasWholeChunks(out));
}

void ScatterInts(Context& context, View updates, int32_t* to) {
  Launch(context, "scatter_ints", ScatterIntsKernel, {Blocks(updates.rows, kIndexThreads), kIndexThreads},
         updates.as<int32_t>(), updates.rows, to);
}

void ResolveTokens(Context& context, View tokens, const int32_t* sequences, const int32_t* last_tokens) {
  Launch(context, "resolve_tokens", ResolveTokensKernel, {Blocks(tokens.rows, kIndexThreads), kIndexThreads}, tokens,
         sequences, last_tokens);
}

}  // namespace moiety::cuda
