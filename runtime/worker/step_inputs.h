// Packs a data-parallel group's step plan into one buffer of 32-bit words, which reaches the device in a single copy.
#pragma once

#include <vector>

#include "kernels/attention_args.h"
#include "runtime/engine/step_plan.h"
#include "runtime/options/options.h"
#include "runtime/worker/cache_memory.h"
#include "runtime/worker/sampler.h"

namespace moiety {

// The sizes of a step, and where each of its inputs lies in the buffer. A step that replays a CUDA graph is padded to
// the graph's row count. That count then fixes everything here but the page updates, which are applied outside the
// graph.
struct InputLayout {
  int64_t rows = 0;
  int64_t decode_rows = 0;  // These come first. The rest belong to prefills, which `spans` describes.
  int64_t sampling = 0;     // The sequences that sample a token.
  int64_t verifying = 0;    // Those of them that verify drafts; they come first.
  // The rows of logits to sample from: the first of each sampling sequence, then the second of each verifying one, and
  // so on, so that each round of sampling reads a contiguous block.
  int64_t sample_rows = 0;
  int64_t scored_rows = 0;
  std::vector<PrefillSpan> spans;
  SamplingNeeds needs;

  Range rotation;  // One number that changes at every step, so that routers take an expert's replicas in turn.
  // For each row: its token, its position, its sequence index and its adapter slot.
  Range tokens;
  Range positions;
  Range sequences;
  Range adapters;
  Range samples;          // A SampleRow for each sampling sequence.
  Range next_tokens;      // With drafting: the token after each row, which the draft head reads.
  Range draft_sequences;  // With drafting: a DraftSequence for each sampling sequence.
  Range device_spans;     // A copy of `spans`.
  // The rows that go through the LM head (those to sample from, then those to score), and their adapter slots.
  Range head_rows;
  Range head_adapters;
  Range targets;       // For each scored row, the token that follows it.
  Range page_updates;  // Pairs of an offset in the page tables and the page to write there.
  int64_t words = 0;   // In all.
};

// The size of a buffer that holds any step within `limits`.
int64_t MostInputWords(const EngineLimits& limits);

// Writes `plan` into the host buffer `words`. A nonzero `padded_rows` pads a decode step, whose sequences have
// `drafts` + 1 rows each, to that many rows, and gives every sequence, real or padding, a SampleRow.
InputLayout PackInputs(const GroupPlan& plan, int64_t padded_rows, int drafts, const CacheMemory& caches,
                       int32_t rotation, View words);

}  // namespace moiety
