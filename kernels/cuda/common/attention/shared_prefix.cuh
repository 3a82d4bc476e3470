// Reading a shared prefix once for all the decode rows that share it.
//
// Once a step, FindSharedPrefixes gathers rows whose page tables start alike into "cohorts". In each layer,
// AttendSharedPrefixes then attends over a cohort's shared pages for all its rows together. The decode kernel takes
// each row's other pages, and merges the results.
//
// To balance the work, the cohorts' shared pages are numbered in one sequence, and each block takes an equal range.
// The pages of one cohort in one range are a "piece".
#pragma once

#include "kernels/cuda/common/attention/softmax.cuh"
#include "kernels/cuda/common/attention/stages.cuh"

namespace moiety::cuda::MOIETY_TIER {

inline constexpr int kCohortRows = 16;
inline constexpr int kSharedStepPages = 4;  // Shared pages come in multiples of this.

// With fewer rows, L2 catches most repeated reads, and one more launch in each layer would cost more than it saves.
// A row's bits depend on its cohort, so a deterministic back end makes none.
inline bool SharesPrefixes(const Context& context, const AttentionBatch& batch) {
  return batch.shared_prefixes != nullptr && batch.decode_rows >= 16 && !context.deterministic();
}

// Whether AppendAhead writes keys in this step. Pages must then not be loaded before WaitForInputs().
__device__ __forceinline__ bool AppendsAhead(const AttentionRows& rows) {
  return rows.share_sequences || rows.span_count > 0;
}

// A decode row's entry in AttentionBatch::shared_prefixes.
struct alignas(16) SharedPrefix {
  int first = 0;  // The numbers of the cohort's pages are [first, first + pages).
  int pages = 0;  // 0 if the row is in no cohort.
  int total = 0;  // Of all cohorts.
  int place = 0;  // In an order of the rows that has the cohorts one after another.
  int first_place = 0;
  int rows = 0;
  int sequence = 0;

  // For use before WaitForInputs().
  __device__ static SharedPrefix Read(const SharedPrefix* from) {
    const int4 a = __ldcg(reinterpret_cast<const int4*>(from));
    const int4 b = __ldcg(reinterpret_cast<const int4*>(from) + 1);
    return {a.x, a.y, a.z, a.w, b.x, b.y, b.z};
  }
};
static_assert(sizeof(SharedPrefix) == kSharedPrefixWords * sizeof(int32_t));

// What AttendSharedPrefixes leaves for the decode kernel.
struct SharedPieces {
  std::span<const SharedPrefix> prefixes;  // Of the first rows. Any others share nothing.
  int ranges = 0;
  // A row's result in range r has the index place + r * kCohortRows. Later ranges hold only the same or later cohorts,
  // so no two results get the same index.
  Partials partials;

  __device__ int RangePages(int total) const {
    constexpr int kFewest = 4 * kSharedStepPages;
    return max((total + ranges * kSharedStepPages - 1) / (ranges * kSharedStepPages) * kSharedStepPages, kFewest);
  }
};

// Takes its results' memory from `scratch`.
SharedPieces AttendSharedPrefixes(Context& context, Scratch& scratch, const AttentionBatch& batch,
                                  const AttentionArgs& args);

}  // namespace moiety::cuda::MOIETY_TIER
