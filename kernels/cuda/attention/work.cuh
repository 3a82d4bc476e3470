// How attention's work is cut among blocks.
#pragma once

#include "kernels/cuda/attention/stages.cuh"

namespace moiety::cuda {

// In decoding, a row's pages are cut into segments, which go round the splits; within a split, page p belongs to
// stream p % kStreams. Each stream runs its own softmax a page at a time. Streams are joined in order, then splits.
// A deterministic back end fixes the two numbers below, and its prefill follows the same order.
inline constexpr int kStreams = 4;
inline constexpr int kFixedSegmentPages = 32;
inline constexpr int kFixedSplits = 8;

// A block's queries: consecutive (token, head) pairs of one span, for heads that share their keys.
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

// Span i starts at tile (the queries before it) / size + i, which leaves room for all and needs no table.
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

}  // namespace moiety::cuda
