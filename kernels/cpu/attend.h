// The core of the CPU's attention, softmax(scale * Q K^T) V over a paged cache, shared by all its kinds. The caller has
// already prepared the queries and appended the step's own tokens to the cache.
#pragma once

#include <span>
#include <vector>

#include "kernels/cpu/work.h"
#include "kernels/reach.h"

namespace moiety::cpu {

// The CPU's layout of a KV cache. A page holds, for each KV head in turn, its keys [kPageSize, key_dim] and then its
// values [kPageSize, value_dim]. With `shared`, as in latent attention, it holds only keys, and a token's value is the
// first value_dim channels of its key.
struct PagedCache {
  View memory;
  int kv_heads = 0;
  int key_dim = 0;
  int value_dim = 0;
  bool shared = false;

  // In the cache's own type, F32 or F8_E4M3.
  View Keys(int page, int kv_head) const;
  View Values(int page, int kv_head) const;
};

// Applies RoPE to the first rope.table.cols channels of `x`. `out` may be `x`.
void Rotate(const Rope& rope, int position, const float* x, float* out);

// The page that holds a row's own position.
int PageOf(const AttentionBatch& batch, int64_t row);

// Splits a step's rows into tiles. A tile is a few consecutive rows of one sequence, which share a pass over the cache.
std::vector<Range> TilesOf(const AttentionBatch& batch, int heads_per_kv_head);

struct AttendArgs {
  PagedCache cache;
  int heads = 0;
  float scale = 0;
  View sinks;
  int window = 0;
  int64_t first_row = 0;  // The step's row that comes first in `queries` and `out`.
  View queries;           // [rows, heads * key_dim], or wider with the heads evenly spaced.
  View out;               // [rows, heads * value_dim]
};

// Replaces a head's scores with their unnormalised softmax weights, and returns the softmax's denominator, which
// includes the head's sink.
float Weigh(const AttendArgs& args, int64_t head, float* scores, int64_t count);

// Causal attention for the rows of `tiles`. Each row sums over its own positions in order, so its result does not
// depend, even in the last bit, on which tile it is in.
void Attend(const Threads& threads, const AttentionBatch& batch, std::span<const Range> tiles, const AttendArgs& args);

// Sparse attention: each row attends to the entries that `reach` lists for it. Only key_dim and value_dim of
// `args.cache` are used. `out` may be `queries`.
void AttendWithin(const Threads& threads, const AttentionBatch& batch, const Reach& reach, const AttendArgs& args);

}  // namespace moiety::cpu
