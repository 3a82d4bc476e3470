// Arguments of Backend::MixStreams, for hyper-connections (DeepSeek-V4). These replace a token's one residual vector
// with several, called streams. They have nothing to do with CUDA streams.
#pragma once

#include "core/view.h"

namespace moiety {

inline constexpr int kMostStreams = 4;

// Runs between two sublayers (attention or MLP), in place of the residual add and norm. It adds the previous sublayer's
// output, `update`, to the n streams X_i, and then mixes the streams into the next sublayer's input, `out`. A token's
// "joins" are the weights for that addition: a vector post and an n by n matrix C. In F32, and with e = mix_eps:
//
//   X_i = post_i * update + sum_j C[j][i] * X_j, with post and C from `joins`; without them, X_i += update
//   m = fn * rms(X), the rms taken over all streams at once
//   pre = sigmoid(scale[0] * m[0, n) + base[0, n)) + e, and out = weight * rms(sum_j pre_j * X_j)
//
// With `next_joins`, the rest of m gives the joins for the next call. C is normalised by Sinkhorn's iteration:
//
//   post = 2 * sigmoid(scale[1] * m[n, 2n) + base[n, 2n))
//   C = the softmax of each row of (scale[2] * m[2n, ...) + base[2n, ...)), plus e. Then each column is divided by
//   (its sum + e), and `iterations` - 1 more times each row and then each column.
struct MixStreamsArgs {
  View update;   // [rows, hidden]
  View streams;  // F32 [rows, n * hidden], updated in place.
  View joins;    // F32 [rows, n + n * n]: post, then C. Optional.
  View fn;       // F32 [2n + n * n, n * hidden], or only n rows without `next_joins`.
  View base;     // F32 [1, fn.rows]
  View scale;    // F32 [1, 3], or [1, 1] without `next_joins`.
  int iterations = 0;
  float mix_eps = 0;
  View weight;      // [1, hidden]
  float eps = 0;    // Of both RMS normalisations.
  View next_joins;  // Out; may be `joins`. Optional.
  View out;         // [rows, hidden]
};

}  // namespace moiety
