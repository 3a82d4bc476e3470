// The operations of Backend that only move data: GatherRows, ScatterInts and ResolveTokens. Rows are copied with a
// thread for each 16 bytes.
#include "kernels/cuda/common/chunks.cuh"
#include "kernels/cuda/common/ops.h"

namespace moiety::cuda::MOIETY_TIER {
namespace {

constexpr int kIndexThreads = 256;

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

void ScatterInts(Context& context, View updates, int32_t* to) {
  Launch(context, "scatter_ints", ScatterIntsKernel, {Blocks(updates.rows, kIndexThreads), kIndexThreads},
         updates.as<int32_t>(), updates.rows, to);
}

void ResolveTokens(Context& context, View tokens, const int32_t* sequences, const int32_t* last_tokens) {
  Launch(context, "resolve_tokens", ResolveTokensKernel, {Blocks(tokens.rows, kIndexThreads), kIndexThreads}, tokens,
         sequences, last_tokens);
}

}  // namespace moiety::cuda::MOIETY_TIER
