#include "runtime/worker/step_inputs.h"

#include <algorithm>
#include <cstring>
#include <numeric>

#include "core/status.h"
#include "runtime/engine/pools.h"

namespace moiety {
namespace {

constexpr int64_t kWordAlignment = 4;
constexpr int64_t kSampleWords = sizeof(SampleRow) / sizeof(int32_t);
constexpr int64_t kSpanWords = sizeof(PrefillSpan) / sizeof(int32_t);

void Place(InputLayout& layout, int64_t spans, int64_t page_updates) {
  const auto next = [&layout](int64_t size) {
    const Range range{layout.words, size};
    layout.words += RoundUp(size, kWordAlignment);
    return range;
  };
  layout.rotation = next(1);
  for (Range* range : {&layout.tokens, &layout.positions, &layout.sequences, &layout.adapters})
    *range = next(layout.rows);
  layout.samples = next(layout.sample_rows * kSampleWords);
  layout.device_spans = next(spans * kSpanWords);
  layout.head_rows = next(layout.sample_rows + layout.scored_rows);
  layout.head_adapters = next(layout.head_rows.size);
  layout.targets = next(layout.scored_rows);
  layout.page_updates = next(2 * page_updates);
}

InputLayout Measure(const GroupPlan& plan, int64_t padded_rows) {
  InputLayout layout;
  for (const SequenceStep& sequence : plan.sequences) {
    if (sequence.rows == 1 && layout.spans.empty()) {
      ++layout.decode_rows;
    } else {
      layout.spans.push_back({static_cast<int32_t>(layout.rows), sequence.rows, sequence.position});
    }
    layout.rows += sequence.rows;
    layout.sample_rows += sequence.sample ? 1 : 0;
    layout.scored_rows += sequence.scored_rows;
  }
  MOIETY_CHECK(layout.rows == std::ssize(plan.tokens) && layout.scored_rows == std::ssize(plan.targets));
  if (padded_rows > 0) layout.rows = layout.decode_rows = layout.sample_rows = padded_rows;
  Place(layout, std::ssize(layout.spans), std::ssize(plan.pages));
  return layout;
}

}  // namespace

int64_t MostInputWords(const EngineLimits& limits) {
  InputLayout layout{.rows = limits.max_num_batched_tokens,
                     .sample_rows = limits.max_num_seqs,
                     .scored_rows = limits.max_num_batched_tokens};
  int64_t page_updates = 0;
  for (const PoolShape& pool : PoolsOf(limits)) page_updates += PagesInStep(pool, limits, limits.max_num_seqs);
  Place(layout, limits.max_num_seqs, page_updates);
  return layout.words;
}

InputLayout PackInputs(const GroupPlan& plan, int64_t padded_rows, const CacheMemory& caches, int32_t rotation,
                       View words) {
  InputLayout layout = Measure(plan, padded_rows);
  MOIETY_CHECK(layout.words <= words.elements(), "a plan exceeds the engine's limits");
  const auto at = [&words](Range range) { return words.as<int32_t>() + range.begin; };
  const auto put_sample = [&](int64_t index, const SampleRow& row) {
    std::memcpy(at(layout.samples) + index * kSampleWords, &row, sizeof(row));
  };

  *at(layout.rotation) = rotation;
  std::ranges::copy(plan.tokens, at(layout.tokens));
  std::ranges::copy(plan.targets, at(layout.targets));
  if (!layout.spans.empty())
    std::memcpy(at(layout.device_spans), layout.spans.data(), layout.spans.size() * sizeof(PrefillSpan));
  for (int64_t row = 0; row < padded_rows; ++row) put_sample(row, {});

  int32_t row = 0;
  int64_t sampled = 0;
  int64_t scored = layout.sample_rows;
  for (const SequenceStep& sequence : plan.sequences) {
    std::iota(at(layout.positions) + row, at(layout.positions) + row + sequence.rows, sequence.position);
    std::fill_n(at(layout.sequences) + row, sequence.rows, sequence.slot);
    std::fill_n(at(layout.adapters) + row, sequence.rows, sequence.adapter_slot);
    if (sequence.sample) {
      put_sample(padded_rows > 0 ? row : sampled,
                 {sequence.sampling, sequence.slot, sequence.position + sequence.rows});
      at(layout.head_rows)[sampled] = row + sequence.rows - 1;
      at(layout.head_adapters)[sampled++] = sequence.adapter_slot;
    }
    std::iota(at(layout.head_rows) + scored, at(layout.head_rows) + scored + sequence.scored_rows, row);
    std::fill_n(at(layout.head_adapters) + scored, sequence.scored_rows, sequence.adapter_slot);
    scored += sequence.scored_rows;
    row += sequence.rows;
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
