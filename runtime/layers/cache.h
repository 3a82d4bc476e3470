// The KV caches in which layers keep what they need of earlier tokens. Each is stored in pages.
#pragma once

#include <cstdint>
#include <optional>

#include "kernels/recurrent_args.h"

namespace moiety {

// An entry stands for `tokens_per_entry` consecutive tokens, and must not depend on any later token. The engine may
// compute a position again, after a preemption or a rejected draft, and the layer must then overwrite the entry.
struct CacheSpec {
  int64_t width = 0;           // The values in an entry, on this rank.
  std::optional<DType> dtype;  // By default the activation type.
  int window = 0;              // If positive, a token reads the entries of only this many tokens, its own included.
  int tokens_per_entry = 1;
  int entries_per_page = kPageSize;
  // If set, each page is one recurrent state, and follows the rules of RecurrenceArgs instead. The engine fills in the
  // shape's `drafts`, and that decides the width.
  std::optional<RecurrentShape> state;

  // A row reads the state after the token before it.
  static CacheSpec ForState(const RecurrentShape& shape) {
    return {
        .dtype = DType::kF32, .window = 2, .tokens_per_entry = kStatePageSize, .entries_per_page = 1, .state = shape};
  }

  int64_t EntryWidth(DType activation_dtype) const { return state ? state->PageWidth(activation_dtype) : width; }
  // Must be a multiple of kPageSize. A cached prefix can end only between pages, so small pages give longer hits.
  int page_tokens() const { return tokens_per_entry * entries_per_page; }
  int64_t PageBytes(DType activation_dtype) const {
    return entries_per_page * EntryWidth(activation_dtype) * SizeOf(dtype.value_or(activation_dtype));
  }
};

// Entry e of a sequence is row e % entries_per_page of the page page_table[sequence index][e / entries_per_page]. Only
// the pages of the step's own tokens and of their windows are valid: the rest of the table may name other sequences'.
struct CacheView {
  View entries;     // [pages * entries_per_page, width]
  View page_table;  // I32 [sequences, pages of the longest context], strided.
  int drafts = 0;   // The RecurrentShape::drafts that recurrent states have room for.
};

}  // namespace moiety
