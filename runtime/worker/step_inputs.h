// A group's plan as the integers that kernels read, packed for one copy to the device.
#pragma once

#include <vector>

#include "kernels/attention_args.h"
#include "runtime/engine/step_plan.h"
#include "runtime/options/options.h"
#include "runtime/worker/cache_memory.h"

namespace moiety {

// Places within the packed words. In a padded step all but the page updates follow from the row count alone, which is
// what lets a graph replay.
struct InputLayout {
  int64_t rows = 0;
  int64_t decode_rows = 0;
  int64_t sampling = 0;     // Sequences.
  int64_t verifying = 0;    // The first of those.
  int64_t sample_rows = 0;  // A row of each sampling sequence, then the second of each that verifies, and so on.
  int64_t scored_rows = 0;
  std::vector<PrefillSpan> spans;

  Range rotation;
  Range tokens;
  Range positions;
  Range sequences;
  Range adapters;
  Range samples;      // SampleRows.
  Range next_tokens;  // These two only with drafting.
  Range draft_sequences;
  Range device_spans;
  // The rows that need logits, the sampling ones and then the scored ones, and their adapters.
  Range head_rows;
  Range head_adapters;
  Range targets;
  Range page_updates;  // Pairs of a place in the page table and a page.
  int64_t words = 0;
};

int64_t MostInputWords(const EngineLimits& limits);

// With `padded_rows` (if every sequence has `drafts` + 1 rows) the step has that many, and every sequence a SampleRow.
InputLayout PackInputs(const GroupPlan& plan, int64_t padded_rows, int drafts, const CacheMemory& caches,
                       int32_t rotation, View words);

}  // namespace moiety
