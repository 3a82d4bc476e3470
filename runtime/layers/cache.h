// What a layer keeps of earlier tokens, in pages.
#pragma once

#include <cstdint>
#include <optional>

#include "kernels/attention_args.h"

namespace moiety {

// An entry may depend only on the tokens up to its last. A position can be computed again, and then overwrites.
struct CacheSpec {
  int64_t width = 0;           // Values in an entry, on this rank.
  std::optional<DType> dtype;  // By default the activation type.
  int window = 0;              // If positive, a row reads entries of only this many tokens, its own among them.
  int tokens_per_entry = 1;
  int entries_per_page = kPageSize;

  // A multiple of kPageSize. The prefix cache cuts only between pages, so small is better.
  int page_tokens() const { return tokens_per_entry * entries_per_page; }
  int64_t PageBytes(DType activation_dtype) const {
    return entries_per_page * width * SizeOf(dtype.value_or(activation_dtype));
  }
};

// A sequence's entry e is row e % entries_per_page of page page_table[sequence][e / entries_per_page]. A step has the
// pages of its rows and of their windows; the rest of the table names pages of other sequences.
struct CacheView {
  View entries;     // [pages * entries_per_page, width]
  View page_table;  // I32 [sequences, pages of the longest context], strided.
};

}  // namespace moiety
