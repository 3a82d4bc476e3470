// Causal attention over a paged cache, once queries are ready and the cache holds the step's own tokens.
#pragma once

#include <span>
#include <vector>

#include "kernels/cpu/work.h"
#include "kernels/reach.h"

namespace moiety::cpu {

// A page holds, for each KV head in turn, its keys [kPageSize, key_dim] and then its values [kPageSize, value_dim].
// With `shared`, it holds keys only, and a value is the start of its key.
struct PagedCache {
  View memory;
  int kv_heads = 0;
  int key_dim = 0;
  int value_dim = 0;
  bool shared = false;

  View Keys(int page, int kv_head) const;
  View Values(int page, int kv_head) const;
};

// Rotates the start of `x`, as wide as the rope. `out` may be `x`.
void Rotate(const Rope& rope, int position, const float* x, float* out);

// The page that holds a row's own position.
int PageOf(const AttentionBatch& batch, int64_t row);

// Cuts a step's rows into tiles: runs of one sequence that are short enough to attend together.
std::vector<Range> TilesOf(const AttentionBatch& batch, int heads_per_kv_head);

struct AttendArgs {
  PagedCache cache;
  int heads = 0;
  float scale = 0;
  View sinks;
  int window = 0;
  int64_t first_row = 0;  // The step's row that comes first in `queries` and `out`.
  View queries;           // [rows, heads * key_dim]
  View out;               // [rows, heads * value_dim]
};

// Turns a head's scores into weights, and returns their sum with the sink's.
float Weigh(const AttendArgs& args, int64_t head, float* scores, int64_t count);

// A row's sums run over its own positions in order, so its bits do not depend on its tile.
void Attend(const Threads& threads, const AttentionBatch& batch, std::span<const Range> tiles, const AttendArgs& args);

// The same for entries that differ from row to row. Of `args.cache` only the widths count. `out` may be `queries`.
void AttendWithin(const Threads& threads, const AttentionBatch& batch, const Reach& reach, const AttendArgs& args);

}  // namespace moiety::cpu
