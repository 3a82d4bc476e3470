// Arguments of sparse attention (see docs/sparse-attention.md). A small "indexer" with its own cache of keys scores a
// sequence's cache entries, Backend::Select takes the best for each row, and attention then reads only those.
#pragma once

#include "kernels/attention_args.h"

namespace moiety {

// A paged cache with one row for each entry. Entry j of a sequence covers the `tokens_per_entry` positions that start
// at j * tokens_per_entry.
struct PagedEntries {
  View entries;     // Dense [pages * entries_per_page, width], in the activation type.
  View page_table;  // I32 [sequences, pages]. AttentionBatch's rule on who may write it applies here too.
  int tokens_per_entry = 1;
  int entries_per_page = kPageSize;

  // How many entries a row at `position` can see: those whose last token is not after its own.
  constexpr int Visible(int position) const { return (position + 1) / tokens_per_entry; }
  constexpr int64_t most_visible() const { return page_table.cols * entries_per_page; }
  // The row of `entries` that holds an entry.
  constexpr int RowOf(int sequence, int entry) const {
    const int32_t* pages = static_cast<const int32_t*>(page_table.data) + sequence * page_table.stride;
    return pages[entry / entries_per_page] * entries_per_page + entry % entries_per_page;
  }
};

// Prepares the indexer's keys and queries: applies LayerNorm to each key, applies RoPE to the first channels of each
// key and each query head, and appends the keys to the cache.
struct IndexKeysArgs {
  View keys;     // [rows, dim]
  View queries;  // [rows, heads * dim], rotated in place.
  View norm_weight;
  View norm_bias;  // F32.
  float eps = 0;
  Rope rope;           // At most `dim` wide.
  PagedEntries cache;  // An entry for each token.
};

// Each row chooses the selection.cols visible entries with the highest scores. Of equal scores the earlier entry wins.
//
//   score(entry) = the sum over heads h of weights[h] * max(dot(queries[h], key of the entry), 0)
//
// A row of `selection` lists its entries in ascending order, padded with -1 if it sees too few. Padding rows get only
// -1. The cache must already hold the step's own entries.
struct SelectArgs {
  View queries;  // [rows, heads * key width]
  View weights;  // [rows, heads], in the activation type or F32.
  PagedEntries keys;
  View selection;  // Out: I32 [rows, top-k].
};

// Attention in which each cache entry is both the key and the value, for every head. One softmax covers the latest
// `window` tokens in `recent` and the selected entries of `past`; either part may be absent. Both caches must already
// hold the step's own entries.
struct GatheredAttentionArgs {
  View queries;  // [rows, heads * width]
  int heads = 0;
  float scale = 0;
  View sinks;  // F32 [1, heads], as in AttentionArgs. Optional.
  int window = 0;
  PagedEntries recent;  // An entry for each token. Nothing before the window is read.
  PagedEntries past;    // Optional.
  View selection;       // Entries of `past`, from Backend::Select. If absent, a row reads all that it can see.
  View out;             // [rows, heads * width]. May be `queries`.
};

}  // namespace moiety
