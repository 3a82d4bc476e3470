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
void Place(InputLayout& layout, const EngineLimits& limits, int64_t spans, int64_t page_updates) {
  const auto next = [&layout](int64_t size) {
    const Range range{layout.words, size};
    layout.words += RoundUp(size, kWordAlignment);
    return range;
  };
  const bool head = limits.head_drafts() > 0;
  layout.counted = head || layout.rounds > 1;
  layout.rotation = next(1);
  for (Range* range : {&layout.tokens, &layout.positions, &layout.sequences, &layout.adapters})
    *range = next(layout.rows);
  layout.samples = next(layout.sample_rows * kSampleWords);
  layout.next_tokens = next(head ? layout.rows : 0);
  layout.draft_sequences = next(layout.counted ? layout.sampling * kDraftWords : 0);
  layout.device_spans = next(spans * kSpanWords);
  layout.head_rows = next(layout.sample_rows + layout.scored_rows);
  layout.head_adapters = next(layout.head_rows.size);
  layout.targets = next(layout.scored_rows);
  layout.page_updates = next(2 * page_updates);
}

int32_t SampleRowsOf(const SequenceStep& sequence) {
  return sequence.verifies ? sequence.rows : sequence.sample ? 1 : 0;
}

InputLayout Measure(const GroupPlan& plan, GraphSize graph, const EngineLimits& limits) {
  InputLayout layout{.needs = SamplingNeeds::Of(plan)};
  for (const SequenceStep& sequence : plan.sequences) {
    if (sequence.verifies || (sequence.rows == 1 && layout.spans.empty())) {
      layout.decode_rows += sequence.rows;
    } else {
      layout.spans.push_back({static_cast<int32_t>(layout.rows), sequence.rows, sequence.position});
    }
    if (sequence.sample)
      layout.first_samples.push_back(static_cast<int32_t>(graph.rows > 0 ? layout.rows : layout.sample_rows));
    layout.rows += sequence.rows;
    layout.sampling += sequence.sample ? 1 : 0;
    layout.sample_rows += SampleRowsOf(sequence);
    layout.rounds = std::max(layout.rounds, SampleRowsOf(sequence));
    layout.scored_rows += sequence.scored_rows;
  }
  MOIETY_CHECK(layout.rows == std::ssize(plan.tokens) && layout.scored_rows == std::ssize(plan.targets));
  if (graph.rows > 0) {
    layout.rows = layout.decode_rows = layout.sample_rows = graph.rows;
    layout.sampling = std::min<int64_t>(graph.rows / (1 + limits.head_drafts()), limits.max_num_seqs);
    layout.rounds = static_cast<int>(std::min<int64_t>(1 + graph.drafts, graph.rows));
  }
  Place(layout, limits, std::ssize(layout.spans), std::ssize(plan.pages));
  return layout;
}

}  // namespace

int64_t MostInputWords(const EngineLimits& limits) {
  InputLayout layout{.rows = limits.max_num_batched_tokens,
                     .sampling = limits.max_num_seqs,
                     .sample_rows = limits.most_decode_rows(),
                     .rounds = 1 + limits.draft_tokens,
                     .scored_rows = limits.max_num_batched_tokens};
  int64_t page_updates = 0;
  for (const PoolShape& pool : PoolsOf(limits)) page_updates += PagesInStep(pool, limits, limits.max_num_seqs);
  Place(layout, limits, limits.max_num_seqs, page_updates);
  return layout.words;
}

InputLayout PackInputs(const GroupPlan& plan, GraphSize graph, const EngineLimits& limits, const CacheMemory& caches,
                       int32_t rotation, View words) {
  InputLayout layout = Measure(plan, graph, limits);
  MOIETY_CHECK(layout.words <= words.elements(), "a plan exceeds the engine's limits");
  const auto at = [&words](Range range) { return words.as<int32_t>() + range.begin; };
  const auto put = [&at](Range range, int64_t index, const auto& value) {
    std::memcpy(at(range) + index * sizeof(value) / sizeof(int32_t), &value, sizeof(value));
  };

  *at(layout.rotation) = rotation;
  std::ranges::copy(plan.tokens, at(layout.tokens));
  std::ranges::copy(plan.targets, at(layout.targets));
  if (!layout.spans.empty())
    std::memcpy(at(layout.device_spans), layout.spans.data(), layout.spans.size() * sizeof(PrefillSpan));
  std::fill_n(at(layout.next_tokens), layout.next_tokens.size, 0);
  for (int64_t i = 0; i < layout.sample_rows; ++i) put(layout.samples, i, SampleRow());
  for (int64_t i = 0; layout.counted && i < layout.sampling; ++i) put(layout.draft_sequences, i, DraftSequence());

  int32_t row = 0;
  int64_t sampled = 0;
  int64_t scored = layout.sample_rows;
  for (const SequenceStep& sequence : plan.sequences) {
    const int32_t end = row + sequence.rows;
    std::iota(at(layout.positions) + row, at(layout.positions) + end, sequence.position);
    std::fill_n(at(layout.sequences) + row, sequence.rows, sequence.sequence_index);
    std::fill_n(at(layout.adapters) + row, sequence.rows, sequence.adapter_slot);
    if (limits.head_drafts() > 0 && !sequence.verifies) {
      *std::copy_n(at(layout.tokens) + row + 1, sequence.rows - 1, at(layout.next_tokens) + row) = sequence.next_token;
    }
    if (sequence.sample) {
      const int32_t count = SampleRowsOf(sequence);
      const int32_t first = layout.first_samples[sampled];
      // A step that verifies a head's drafts takes its position and its whole seed from the device.
      const bool lacks_last_token = !sequence.verifies && plan.tokens[end - 1] == kLastSampled;
      put(layout.samples, first,
          SampleRow{sequence.sampling, sequence.sequence_index, sequence.position + sequence.rows - count + 1,
                    lacks_last_token ? 1 : 0});
      if (layout.counted) {
        put(layout.draft_sequences, sampled,
            DraftSequence{sequence.sequence_index, end - count, count, sequence.limit, first});
      }
      std::iota(at(layout.head_rows) + first, at(layout.head_rows) + first + count, end - count);
      std::fill_n(at(layout.head_adapters) + first, count, sequence.adapter_slot);
      ++sampled;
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
