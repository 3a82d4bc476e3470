#include "runtime/worker/step_inputs.h"

#include <algorithm>
#include <cstring>
#include <numeric>

#include "core/status.h"
#include "kernels/draft_args.h"
#include "runtime/engine/pools.h"

namespace moiety {
namespace {

constexpr int64_t kWordAlignment = 4;
constexpr int64_t kSampleWords = sizeof(SampleRow) / sizeof(int32_t);
constexpr int64_t kDraftWords = sizeof(DraftSequence) / sizeof(int32_t);
constexpr int64_t kSpanWords = sizeof(PrefillSpan) / sizeof(int32_t);

// Sets the ranges of `layout` from its counts.
void Place(InputLayout& layout, int drafts, int64_t spans, int64_t page_updates) {
  const auto next = [&layout](int64_t size) {
    const Range range{layout.words, size};
    layout.words += RoundUp(size, kWordAlignment);
    return range;
  };
  layout.sample_rows = layout.sampling + layout.verifying * drafts;
  layout.rotation = next(1);
  for (Range* range : {&layout.tokens, &layout.positions, &layout.sequences, &layout.adapters})
    *range = next(layout.rows);
  layout.samples = next(layout.sampling * kSampleWords);
  layout.next_tokens = next(drafts > 0 ? layout.rows : 0);
  layout.draft_sequences = next(drafts > 0 ? layout.sampling * kDraftWords : 0);
  layout.device_spans = next(spans * kSpanWords);
  layout.head_rows = next(layout.sample_rows + layout.scored_rows);
  layout.head_adapters = next(layout.head_rows.size);
  layout.targets = next(layout.scored_rows);
  layout.page_updates = next(2 * page_updates);
}

InputLayout Measure(const GroupPlan& plan, int64_t padded_rows, int drafts) {
  InputLayout layout{.needs = SamplingNeeds::Of(plan)};
  for (const SequenceStep& sequence : plan.sequences) {
    if (sequence.verifies || (sequence.rows == 1 && layout.spans.empty())) {
      layout.decode_rows += sequence.rows;
    } else {
      layout.spans.push_back({static_cast<int32_t>(layout.rows), sequence.rows, sequence.position});
    }
    layout.rows += sequence.rows;
    layout.sampling += sequence.sample ? 1 : 0;
    layout.verifying += sequence.verifies ? 1 : 0;
    layout.scored_rows += sequence.scored_rows;
  }
  MOIETY_CHECK(layout.rows == std::ssize(plan.tokens) && layout.scored_rows == std::ssize(plan.targets));
  if (padded_rows > 0) {
    layout.rows = layout.decode_rows = padded_rows;
    layout.sampling = layout.verifying = padded_rows / (drafts + 1);
  }
  Place(layout, drafts, std::ssize(layout.spans), std::ssize(plan.pages));
  return layout;
}

}  // namespace

int64_t MostInputWords(const EngineLimits& limits) {
  InputLayout layout{.rows = limits.max_num_batched_tokens,
                     .sampling = limits.max_num_seqs,
                     .verifying = limits.max_num_seqs,
                     .scored_rows = limits.max_num_batched_tokens};
  int64_t page_updates = 0;
  for (const PoolShape& pool : PoolsOf(limits)) page_updates += PagesInStep(pool, limits, limits.max_num_seqs);
  Place(layout, limits.draft_tokens, limits.max_num_seqs, page_updates);
  return layout.words;
}

InputLayout PackInputs(const GroupPlan& plan, int64_t padded_rows, int drafts, const CacheMemory& caches,
                       int32_t rotation, View words) {
  InputLayout layout = Measure(plan, padded_rows, drafts);
  MOIETY_CHECK(layout.words <= words.elements(), "a plan exceeds the engine's limits");
  const auto at = [&words](Range range) { return words.as<int32_t>() + range.begin; };
  const auto put_sample = [&](int64_t index, const SampleRow& sample, const DraftSequence& rows, int32_t adapter) {
    std::memcpy(at(layout.samples) + index * kSampleWords, &sample, sizeof(sample));
    if (drafts > 0) std::memcpy(at(layout.draft_sequences) + index * kDraftWords, &rows, sizeof(rows));
    for (int round = 0; round < rows.rows; ++round) {
      const int64_t place = index + (round == 0 ? 0 : layout.sampling + (round - 1) * layout.verifying);
      at(layout.head_rows)[place] = rows.row + round;
      at(layout.head_adapters)[place] = adapter;
    }
  };

  *at(layout.rotation) = rotation;
  std::ranges::copy(plan.tokens, at(layout.tokens));
  std::ranges::copy(plan.targets, at(layout.targets));
  if (!layout.spans.empty())
    std::memcpy(at(layout.device_spans), layout.spans.data(), layout.spans.size() * sizeof(PrefillSpan));
  std::fill_n(at(layout.next_tokens), layout.next_tokens.size, 0);
  for (int32_t row = 0; row < padded_rows; row += drafts + 1) {
    put_sample(row / (drafts + 1), {}, {.row = row, .rows = drafts + 1}, -1);
  }

  int32_t row = 0;
  int64_t sampled = 0;
  int64_t scored = layout.sample_rows;
  for (const SequenceStep& sequence : plan.sequences) {
    const int32_t end = row + sequence.rows;
    std::iota(at(layout.positions) + row, at(layout.positions) + end, sequence.position);
    std::fill_n(at(layout.sequences) + row, sequence.rows, sequence.sequence_index);
    std::fill_n(at(layout.adapters) + row, sequence.rows, sequence.adapter_slot);
    if (drafts > 0 && !sequence.verifies) {
      *std::copy_n(at(layout.tokens) + row + 1, sequence.rows - 1, at(layout.next_tokens) + row) = sequence.next_token;
    }
    if (sequence.sample) {
      const int32_t candidates = sequence.verifies ? sequence.rows : 1;
      // A step that verifies takes its whole seed from the drafter's state on the device.
      const bool lacks_last_token = !sequence.verifies && plan.tokens[end - 1] == kLastSampled;
      put_sample(
          padded_rows > 0 ? row / (drafts + 1) : sampled++,
          {sequence.sampling, sequence.sequence_index, sequence.position + sequence.rows, lacks_last_token ? 1 : 0},
          {sequence.sequence_index, end - candidates, candidates, sequence.limit}, sequence.adapter_slot);
    }
    std::iota(at(layout.head_rows) + scored, at(layout.head_rows) + scored + sequence.scored_rows, row);
    std::fill_n(at(layout.head_adapters) + scored, sequence.scored_rows, sequence.adapter_slot);
    scored += sequence.scored_rows;
    row = end;
  }
  for (; row < layout.rows; ++row) {
    at(layout.tokens)[row] = at(layout.positions)[row] = 0;
    at(layout.sequences)[row] = at(layout.adapters)[row] = -1;
  }

  int32_t* update = at(layout.page_updates);
  for (const PageUpdate& page : plan.pages) {
    *update++ = caches.PlaceOf(page);
    *update++ = page.page;
  }
  return layout;
}

}  // namespace moiety
