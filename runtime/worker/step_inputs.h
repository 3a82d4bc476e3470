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
// the graph's size. That size then fixes every range but the page updates, which are applied outside the graph.
struct InputLayout {
  int64_t rows = 0;
  int64_t decode_rows = 0;  // These come first. The rest belong to prefills, which `spans` describes.
  int64_t sampling = 0;     // The sequences that sample a token.
  int64_t sample_rows = 0;  // The rows that they may sample from: one each, and one for each draft.
  int rounds = 1;           // The most of those rows that one sequence has.
  bool counted = false;     // Whether the device counts each sequence's new tokens. Otherwise each gets one.
  int64_t scored_rows = 0;
  std::vector<PrefillSpan> spans;
  std::vector<int32_t> first_samples;  // For each of the plan's sampling sequences, its first sample row.
  SamplingNeeds needs;

  Range rotation;  // One number that changes at every step, so that routers take an expert's replicas in turn.
  // For each row: its token, its position, its sequence index and its adapter slot.
  Range tokens;
  Range positions;
  Range sequences;
  Range adapters;
  Range samples;          // A SampleRow for each sample row. Those of drafts start as padding.
  Range next_tokens;      // With a draft head: the token after each row, which the head reads.
  Range draft_sequences;  // If `counted`: a DraftSequence for each sampling sequence.
  Range device_spans;     // A copy of `spans`.
  // The rows that go through the LM head (those to sample from, then those to score), and their adapter slots.
  Range head_rows;
  Range head_adapters;
  Range targets;       // For each scored row, the token that follows it.
  Range page_updates;  // Pairs of an offset in the page tables and the page to write there.
  int64_t words = 0;   // In all.
};

// The steps that one CUDA graph serves: those with only decode rows, and no more than it has.
struct GraphSize {
  int drafts = 0;    // The most that a sequence may have.
  int64_t rows = 0;  // 0 stands for no graph.

  auto operator<=>(const GraphSize&) const = default;  // NOLINT(modernize-use-nullptr): a false alarm.
};

// The size of a buffer that holds any step within `limits`.
int64_t MostInputWords(const EngineLimits& limits);

// Writes `plan` into the host buffer `words`. If the step replays a graph, every row is a sample row.
InputLayout PackInputs(const GroupPlan& plan, GraphSize graph, const EngineLimits& limits, const CacheMemory& caches,
                       int32_t rotation, View words);

}  // namespace moiety
