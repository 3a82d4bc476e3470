// Declares the kernel launches that attention.cu puts together, and the helpers that those kernels share.
//
// A page of the grouped-query cache is [kv_heads][K, V][kPageSize][head_dim]. A page of the latent cache is
// [kPageSize][width].
#pragma once

#include "kernels/cuda/common/chunks.cuh"
#include "kernels/reach.h"

namespace moiety::cuda::MOIETY_TIER {

// An AttentionBatch in the form that a kernel takes as a parameter. `rows` counts decode and prefill rows together.
struct AttentionRows {
  int decode_rows;
  int rows;
  int span_count;
  const PrefillSpan* spans;
  const int32_t* positions;
  const int32_t* sequences;
  View page_table;
  bool share_sequences;

  explicit AttentionRows(const AttentionBatch& batch)
      : decode_rows(batch.decode_rows),
        rows(batch.spans.empty() ? decode_rows : batch.spans.back().first_row + batch.spans.back().rows),
        span_count(static_cast<int>(batch.spans.size())),
        spans(batch.device_spans),
        positions(batch.positions),
        sequences(batch.sequences),
        page_table(batch.page_table),
        share_sequences(batch.rows_share_sequences) {}

  __device__ const int32_t* PagesOf(int sequence) const {
    return static_cast<const int32_t*>(page_table.data) + sequence * page_table.stride;
  }
};

// Reads a position, sequence index or page number before WaitForInputs(). It reads from L2, since L1 may hold a stale
// value until then.
__device__ __forceinline__ int ReadIndex(const int32_t* at) {
  int value;
  asm volatile("ld.global.cg.s32 %0, [%1];" : "=r"(value) : "l"(at) : "memory");
  return value;
}

// PagedEntries::RowOf, for use before WaitForInputs().
__device__ __forceinline__ int64_t ReadRowOf(const PagedEntries& cache, int sequence, int entry) {
  const int32_t* pages = static_cast<const int32_t*>(cache.page_table.data) + sequence * cache.page_table.stride;
  return int64_t{ReadIndex(pages + entry / cache.entries_per_page)} * cache.entries_per_page +
         entry % cache.entries_per_page;
}

// For a kernel launched with `overlaps_top_k`, which runs at the same time as the selection's top-k kernel (see Select
// in attention.h). Its inputs are complete when it starts, so it reads them from L2 without WaitForInputs(). But it
// must not finish before the top-k does, or the next kernel's wait would no longer cover that. So its last block ends
// with this call.
__device__ __forceinline__ void WaitIfLastBlock() {
  if (blockIdx.x == gridDim.x - 1 && blockIdx.y == gridDim.y - 1 && blockIdx.z == gridDim.z - 1) WaitForInputs();
}

// The first position that a row at `position` sees.
__device__ __forceinline__ int WindowStart(int position, int window) {
  return window > 0 ? max(position - window + 1, 0) : 0;
}

constexpr bool IsFp8(const View& cache) { return cache.dtype == DType::kF8E4M3; }

// The element of the grouped-query cache at which a head's keys in a page start, or its values.
__device__ __forceinline__ int64_t PageStart(const AttentionArgs& args, int64_t page, int kv_head, bool values) {
  return ((page * args.kv_heads + kv_head) * 2 + values) * kPageSize * args.head_dim;
}

// Grouped-query attention on tensor cores, for heads of 64, 128 or 256 in aligned views. AppendAhead first appends the
// prefill rows' keys and values to the cache. AttendDecodeRows appends its rows' own, except that decode rows that
// share sequences are appended ahead too. Its `rows` may count the batch's spans as decode rows. The last two attend
// for prefill rows: AttendSpans is faster, and AttendSpansInDecodeOrder gives the same bits as decoding.
void AppendAhead(Context& context, const AttentionRows& rows, const AttentionArgs& args);
void AttendDecodeRows(Context& context, const AttentionBatch& batch, const AttentionRows& rows,
                      const AttentionArgs& args);
void AttendSpans(Context& context, const AttentionRows& rows, const AttentionArgs& args);
void AttendSpansInDecodeOrder(Context& context, const AttentionRows& rows, const AttentionArgs& args);

// Returns pick(std::integral_constant<int, head_dim>()), for one of those widths.
template <typename Pick>
auto ForHeadWidth(int head_dim, const Pick& pick) {
  return head_dim == 64    ? pick(std::integral_constant<int, 64>())
         : head_dim == 128 ? pick(std::integral_constant<int, 128>())
                           : pick(std::integral_constant<int, 256>());
}

// Multiplies the output by its gate, after any of these kernels.
void GateOutput(Context& context, const AttentionRows& rows, const AttentionArgs& args);

// Grouped-query attention for any shape.
void AttendPlainly(Context& context, const AttentionRows& rows, const AttentionArgs& args);

// The operands of attention in which all heads share their keys, and a value is the first `value_width` of its key's
// `width` channels. Latent and gathered attention both come down to this.
struct LatentProblem {
  Bf16* queries;  // A row's heads are `width` apart, here and in `out`.
  int64_t query_stride;
  Bf16* out;  // May be the queries.
  int64_t out_stride;
  Reach reach;
  View sinks;
  int heads;
  int width;
  int value_width;
  float scale;
  bool decode_rows_only = false;  // Prefill rows have no place in `queries`; see decompress.cuh.
};
inline constexpr int kFastLatentWidth = 576;
inline constexpr int kFastLatentValueWidth = 512;
// AttendLatent runs on tensor cores. It needs aligned views, values of kFastLatentValueWidth, and keys of that width or
// of kFastLatentWidth. AttendLatentPlainly takes any shape.
void AttendLatent(Context& context, const AttentionRows& rows, const LatentProblem& problem);
void AttendLatentPlainly(Context& context, const AttentionRows& rows, const LatentProblem& problem);

// Appends the rows to the cache and writes the rotated part of each query: to problem.queries, or in place for a row
// that is not there.
void AppendLatent(Context& context, const AttentionRows& rows, const LatentAttentionArgs& args,
                  const LatentProblem& problem, bool overlaps_top_k);
// The products with the two halves of kv_b, adapters included. AbsorbKeys writes the latent part of problem.queries.
// ProjectValues turns the attention results, which replace those queries, into `args.out`.
void AbsorbKeys(Context& context, int rows, const LatentAttentionArgs& args, const LatentProblem& problem,
                bool overlaps_top_k);
void ProjectValues(Context& context, int rows, const LatentAttentionArgs& args, const LatentProblem& problem);

}  // namespace moiety::cuda::MOIETY_TIER
