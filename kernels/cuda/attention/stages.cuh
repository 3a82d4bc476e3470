// The launches that attention is put together from.
//
// A page of the grouped-query cache is [kv_heads][K, V][kPageSize][head_dim]; a latent page is [kPageSize][width].
#pragma once

#include "kernels/cuda/chunks.cuh"
#include "kernels/reach.h"

namespace moiety::cuda {

// An AttentionBatch as kernels see it.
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

// Reads an index of the batch from L2, since L1 may be out of date until WaitForInputs.
__device__ __forceinline__ int ReadIndex(const int32_t* at) {
  int value;
  asm volatile("ld.global.cg.s32 %0, [%1];" : "=r"(value) : "l"(at) : "memory");
  return value;
}

// PagedEntries::RowOf, for a kernel that has not waited yet.
__device__ __forceinline__ int64_t ReadRowOf(const PagedEntries& cache, int sequence, int entry) {
  const int32_t* pages = static_cast<const int32_t*>(cache.page_table.data) + sequence * cache.page_table.stride;
  return int64_t{ReadIndex(pages + entry / cache.entries_per_page)} * cache.entries_per_page +
         entry % cache.entries_per_page;
}

__device__ __forceinline__ void PrefetchLine(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

// A kernel that runs `beside` the end of a selection has its inputs when it starts, and reads them from L2. Its last
// block waits afterwards, so that the next kernel's wait still covers all earlier ones.
__device__ __forceinline__ void WaitIfLastBlock() {
  if (blockIdx.x == gridDim.x - 1 && blockIdx.y == gridDim.y - 1 && blockIdx.z == gridDim.z - 1) WaitForInputs();
}

// The first position that a row at `position` sees.
__device__ __forceinline__ int WindowStart(int position, int window) {
  return window > 0 ? max(position - window + 1, 0) : 0;
}

// One head's keys in a grouped-query page. Its values follow.
__device__ __forceinline__ Bf16* KeysOf(const AttentionArgs& args, int64_t page, int kv_head) {
  return static_cast<Bf16*>(args.cache.data) + (page * args.kv_heads + kv_head) * 2 * kPageSize * args.head_dim;
}

// Grouped-query attention for heads of 64 or 128 in whole chunks. Decode rows append their own keys,
// which is enough unless they share sequences; all others are appended first.
void AppendAhead(Context& context, const AttentionRows& rows, const AttentionArgs& args);
void AttendDecodeRows(Context& context, const AttentionRows& rows, const AttentionArgs& args);
void AttendSpans(Context& context, const AttentionRows& rows, const AttentionArgs& args);

// Grouped-query attention for any shape.
void AttendPlainly(Context& context, const AttentionRows& rows, const AttentionArgs& args);

// Attention in which all heads share their keys, and a value is the start of its key.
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
};
inline constexpr int kFastLatentWidth = 576;
inline constexpr int kFastLatentValueWidth = 512;
// For those widths, or for keys that are no wider than such values; all in whole chunks.
void AttendLatent(Context& context, const AttentionRows& rows, const LatentProblem& problem);
void AttendLatentPlainly(Context& context, const AttentionRows& rows, const LatentProblem& problem);

// Appends the rows to the cache and writes the rotated part of each query.
void AppendLatent(Context& context, const AttentionRows& rows, const LatentAttentionArgs& args,
                  const LatentProblem& problem, bool beside);
// The two halves of kv_b, adapters included: into the queries' latent part, and from there to `args.out`.
void AbsorbKeys(Context& context, int rows, const LatentAttentionArgs& args, const LatentProblem& problem, bool beside);
void ProjectValues(Context& context, int rows, const LatentAttentionArgs& args, const LatentProblem& problem);

}  // namespace moiety::cuda
