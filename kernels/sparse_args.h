// Arguments of sparse attention: an indexer chooses some of a sequence's cached entries, and attention reads only
// those.
#pragma once

#include "kernels/attention_args.h"

namespace moiety {

// A paged cache whose entries are plain rows. Entry j stands for tokens_per_entry positions from j * tokens_per_entry.
struct PagedEntries {
  View entries;     // Dense [pages * entries_per_page, width], in the activation type.
  View page_table;  // I32 [sequences, pages], under the rules of AttentionBatch's own.
  int tokens_per_entry = 1;
  int entries_per_page = kPageSize;

  // A row sees the entries whose last token is not after its own.
  constexpr int Visible(int position) const { return (position + 1) / tokens_per_entry; }
  constexpr int64_t most_visible() const { return page_table.cols * entries_per_page; }
  // The row of `entries` that holds an entry.
  constexpr int RowOf(int sequence, int entry) const {
    const int32_t* pages = static_cast<const int32_t*>(page_table.data) + sequence * page_table.stride;
    return pages[entry / entries_per_page] * entries_per_page + entry % entries_per_page;
  }
};

// Gives each key a LayerNorm, rotates the start of it and of each query head, and appends the keys to the cache.
struct IndexKeysArgs {
  View keys;     // [rows, dim]
  View queries;  // [rows, heads * dim], rotated in place.
  View norm_weight;
  View norm_bias;  // F32.
  float eps = 0;
  Rope rope;           // At most `dim` wide.
  PagedEntries cache;  // An entry for each token.
};

// Each row chooses the selection.cols visible entries of highest score; of equal scores the earlier entry wins.
//   score(entry) = the sum over heads h of weights[h] * max(dot(queries[h], key of the entry), 0)
// A row of `selection` lists its entries in rising order, and then -1 if it sees too few. Padding rows get only -1.
// The cache already holds the step's own entries.
struct SelectArgs {
  View queries;  // [rows, heads * key width]
  View weights;  // [rows, heads], in the activation type or F32.
  PagedEntries keys;
  View selection;  // Out: I32 [rows, top-k].
};

// Attention in which an entry is both key and value for every head. One softmax covers the latest `window` tokens and
// the chosen entries of `past`, of which either may be absent. Both caches already hold the step's own entries.
struct GatheredAttentionArgs {
  View queries;  // [rows, heads * width]
  int heads = 0;
  float scale = 0;
  View sinks;  // F32 [1, heads], as in AttentionArgs. Optional.
  int window = 0;
  PagedEntries recent;  // An entry for each token. Nothing before the window is read.
  PagedEntries past;    // Optional.
  View selection;       // Of `past`, as SelectArgs leaves it. If absent, a row reads all the entries that it sees.
  View out;             // [rows, heads * width]. May be `queries`.
};

}  // namespace moiety
