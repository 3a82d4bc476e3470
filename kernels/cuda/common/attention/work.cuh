// How attention's work is divided among blocks and warps, for decode rows and for prefill spans.
#pragma once

#include "kernels/cuda/common/attention/stages.cuh"

namespace moiety::cuda::MOIETY_TIER {

// A decode row can have a long context and only one query, so its pages are divided at two levels:
// - Runs of consecutive pages, called segments, are dealt in turn to several blocks. A block's share is a "split".
// - A split's pages are dealt in turn to its warps. A warp's share is a "stream" (not a CUDA stream).
//
// Each stream runs its own online softmax, one page at a time. The streams' results are then merged in order, and then
// the splits'. A deterministic back end fixes the segment length and the numbers of splits and streams as below, and
// its prefill kernel sums in this same order.
inline constexpr int kStreams = 4;
inline constexpr int kFixedSegmentPages = 32;
inline constexpr int kFixedSplits = 8;

// The queries of one block: `count` consecutive (token, head) pairs of a span, from number `first`. The `heads` heads
// share their keys.
struct QueryTile {
  PrefillSpan span;
  int heads;
  int first;
  int count;  // Not positive if the block has nothing to do.

  // Queries past the end repeat the last.
  __device__ int Token(int query) const { return (first + min(query, count - 1)) / heads; }
  __device__ int Head(int query) const { return (first + min(query, count - 1)) % heads; }
  __device__ int Row(int query) const { return span.first_row + Token(query); }
  __device__ int Position(int query) const { return span.first_position + Token(query); }
};

// How many blocks to launch for all the spans, with `size` queries in a tile. Span i starts at tile (the queries before
// it) / size + i. That leaves room for each span's last, partial tile, and lets FindSpanTile find a block's span by
// binary search, without a table. A few tiles may be empty.
inline int64_t CountSpanTiles(const AttentionRows& rows, int heads, int size) {
  return static_cast<int64_t>(rows.rows - rows.decode_rows) * heads / size + rows.span_count;
}

__device__ __forceinline__ QueryTile FindSpanTile(const AttentionRows& rows, int heads, int size, int tile) {
  const auto start_of = [&](int span) { return (rows.spans[span].first_row - rows.decode_rows) * heads / size + span; };
  int low = 0;
  for (int high = rows.span_count; high - low > 1;) {
    const int middle = (low + high) / 2;
    (start_of(middle) <= tile ? low : high) = middle;
  }
  const PrefillSpan span = rows.spans[low];
  const int first = (tile - start_of(low)) * size;
  return {span, heads, first, min(span.rows * heads - first, size)};
}

}  // namespace moiety::cuda::MOIETY_TIER
