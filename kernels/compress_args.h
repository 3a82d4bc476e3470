// Arguments of the operations around compressed attention. Their ropes pair adjacent channels, and cover the end of a
// head or an entry. Padding rows are left alone.
#pragma once

#include "kernels/sparse_args.h"

namespace moiety {

// Gives each head an RMSNorm, if `eps` is positive, and rotates it by its row's position.
struct RotateHeadsArgs {
  View x;            // [rows, heads * head_dim], changed in place unless there is a `cache`.
  int head_dim = 0;  // Even.
  float eps = 0;
  View weight;  // [1, head_dim], of the norm. Optional.
  Rope rope;
  bool backwards = false;  // By minus the position.
  PagedEntries cache;      // Optional: takes the result, for one head, with an entry for each token.
};

// Appends `x` to `recent`. Each row that ends a block of r = pooled.tokens_per_entry tokens then writes the block's
// entry: for each channel, the sum over the block's tokens t of softmax(z[t] + position_bias[t mod r]) * a[t]. The
// entry gets an RMSNorm, and is rotated by the block's first position.
//
// If a and z are twice as wide as an entry, blocks overlap: the softmax and the sum cover the second half of this
// block's channels together with the first half of the previous block's.
struct CompressArgs {
  View x;              // [rows, 2 * position_bias.cols]: a, then z.
  View position_bias;  // F32 [r, the width of an entry or twice that]
  View weight;         // [1, the width of an entry], which is even.
  float eps = 0;
  Rope rope;
  PagedEntries recent;  // An entry for each token. Only the last pooled_tokens() are read.
  PagedEntries pooled;

  constexpr bool overlaps() const { return position_bias.cols > pooled.entries.cols; }
  constexpr int pooled_tokens() const { return (overlaps() ? 2 : 1) * pooled.tokens_per_entry; }
};

}  // namespace moiety
