// Arguments of Backend::RotateHeads and Backend::Compress, which fill the caches of DeepSeek-V4's compressed attention.
//
// In both, RoPE pairs adjacent channels and covers only the last channels of a head or cache entry. Padding rows are
// left unchanged.
#pragma once

#include "kernels/sparse_args.h"

namespace moiety {

// Applies RMSNorm to each head if `eps` is positive, then RoPE at the row's position.
struct RotateHeadsArgs {
  View x;            // [rows, heads * head_dim], changed in place unless there is a `cache`.
  int head_dim = 0;  // Even.
  float eps = 0;
  View weight;  // [1, head_dim], of the norm. Optional.
  Rope rope;
  bool backwards = false;  // Rotates by minus the position, which undoes RoPE.
  PagedEntries cache;      // Optional. If given, `x` has one head, and the result goes to the token's entry here.
};

// Pools each block of r = pooled.tokens_per_entry consecutive tokens into one cache entry. Each token has values a and
// gate logits z, which are first appended to `recent`. A row that is the last token of a block then writes the block's
// entry in `pooled`. For each channel,
//
//   entry = the sum over the block's tokens t of softmax(z[t] + position_bias[t mod r]) * a[t]
//
// with the softmax taken over t. The entry then gets RMSNorm, and RoPE at the block's first position.
//
// If a and z are twice as wide as an entry, blocks overlap: the softmax and the sum cover the second half of this
// block's channels together with the first half of the previous block's.
struct CompressArgs {
  View x;              // [rows, 2 * position_bias.cols]: a, then z.
  View position_bias;  // F32 [r, the width of an entry or twice that]
  View weight;         // Of the RMSNorm: [1, the width of an entry]. That width is even.
  float eps = 0;
  Rope rope;
  PagedEntries recent;  // An entry for each token. Only the last pooled_tokens() are read.
  PagedEntries pooled;

  constexpr bool overlaps() const { return position_bias.cols > pooled.entries.cols; }
  constexpr int pooled_tokens() const { return (overlaps() ? 2 : 1) * pooled.tokens_per_entry; }
};

}  // namespace moiety
