// Arguments of paged attention.
#pragma once

#include <cstdint>
#include <span>

#include "core/weight.h"
#include "kernels/lora_args.h"

namespace moiety {

inline constexpr int kPageSize = 16;  // Tokens.

// Consecutive rows that hold consecutive positions of one sequence.
struct PrefillSpan {
  int32_t first_row = 0;
  int32_t rows = 0;
  int32_t first_position = 0;
};

// The rows of a step: `decode_rows` single tokens, then the spans in order. A row attends to the positions of its
// sequence up to its own. Decode launches depend on nothing else that the host knows, so a graph can replay them.
//
// Kernels read the device arrays, and what earlier steps have cached, while the kernels before them still run. So only
// copies, ScatterInts and kernels that end with FinishBeforeDependents may write these arrays, and one of those
// must come between two calls that use the same cache.
struct AttentionBatch {
  int32_t decode_rows = 0;
  std::span<const PrefillSpan> spans;         // Host.
  const PrefillSpan* device_spans = nullptr;  // The same, on the device.
  const int32_t* positions = nullptr;         // Device: [rows].
  const int32_t* sequences = nullptr;  // Device: [rows], a row of page_table. -1 pads a decode row: its output is 0.
  View page_table;                     // I32 [sequences, pages of the longest context].
  // Several decode rows may hold positions of one sequence. Each then sees the entries of those before it.
  bool rows_share_sequences = false;
};

enum class RopePairing { kHalfSplit, kAdjacent };

struct Rope {
  View table;  // F32 [positions, width]: width / 2 cosines, then as many sines.
  RopePairing pairing = RopePairing::kHalfSplit;
};

// A cache is [pages * kPageSize, width] in the activation type; the order inside a page is the back end's own.
// Entries past a sequence's end hold anything, NaN included.

// Grouped-query attention: norm each head, clip, rotate, append to the cache, attend.
struct AttentionArgs {
  View qkv;  // [rows, (heads + 2 * kv_heads) * head_dim]: Q, K, V. May be overwritten.
  int heads = 0;
  int kv_heads = 0;
  int head_dim = 0;  // Even; the rope is as wide.
  View q_norm;       // [1, head_dim] RMSNorm weights, both or neither.
  View k_norm;
  float eps = 0;
  float clip = 0;  // If positive, Q, K and V are clamped to [-clip, clip].
  Rope rope;
  float scale = 0;
  // If positive, a row sees only this many positions, its own among them. Pages that lie wholly before the window of
  // a sequence's first row in the step are not read, nor are their entries in the page table.
  int window = 0;
  View cache;  // Width 2 * kv_heads * head_dim.
  View out;    // [rows, heads * head_dim]
  // F32 [1, heads]: for each head one more score, which is not scaled and has no value. Optional.
  View sinks;
};

// Latent attention over a compressed cache: rotate, append, attend, and project through kv_b.
struct LatentAttentionArgs {
  View q;       // [rows, heads * (nope_dim + rope width)], each head [nope | rope]. May be overwritten.
  View latent;  // [rows, kv_b.in() + rope width]: the normalised latent, then the unrotated key. May be overwritten.
  int heads = 0;
  int nope_dim = 0;
  int value_dim = 0;
  Weight kv_b;    // [heads * (nope_dim + value_dim), latent width], each head [key | value]. Plain or block FP8.
  LoraArgs lora;  // On kv_b: one part, whole factors, no bias, no reducer.
  Rope rope;
  float scale = 0;
  View cache;  // As wide as `latent`.
  View out;    // [rows, heads * value_dim]
  // I32 [rows, top-k], as SelectArgs leaves it: the only positions that each row attends to. Optional.
  View selection;
};

}  // namespace moiety
