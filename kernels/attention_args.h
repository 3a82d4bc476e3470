// Arguments of Backend::Attention and Backend::LatentAttention, which attend over a paged KV cache.
//
// A step's tokens are the rows of each activation matrix. The cache is divided into pages of kPageSize tokens, and a
// page table lists each sequence's pages in order of position.
#pragma once

#include <cstdint>
#include <span>

#include "core/weight.h"
#include "kernels/lora_args.h"

namespace moiety {

inline constexpr int kPageSize = 16;  // Tokens.

inline constexpr int kSharedPrefixWords = 8;

// The rows that one sequence prefills in a step: consecutive rows, for consecutive positions.
struct PrefillSpan {
  int32_t first_row = 0;
  int32_t rows = 0;
  int32_t first_position = 0;
};

// Says which sequence and position each row of a step belongs to. First come `decode_rows` rows of one token each, then
// the prefill spans in order. A row attends to its sequence's positions up to its own. The kernel launches for decode
// rows depend only on how many there are, so a CUDA graph can replay them for any sequences.
//
// On a GPU, attention kernels start to read these device arrays, and the cache entries of earlier steps, while the
// kernels before them are still running (see launch.cuh). So the arrays may be written only by an operation that later
// kernels cannot overlap: a copy, ScatterInts, or a kernel that ends with FinishBeforeDependents. One such operation
// must also come between two attention calls that use the same cache.
struct AttentionBatch {
  int32_t decode_rows = 0;
  std::span<const PrefillSpan> spans;         // In host memory.
  const PrefillSpan* device_spans = nullptr;  // The same spans, in device memory.
  const int32_t* positions = nullptr;         // Device: [rows].
  // Device: [rows], each row's sequence index, which is its row of `page_table`. -1 marks a decode row as padding,
  // whose output is 0.
  const int32_t* sequences = nullptr;
  View page_table;  // I32 [sequences, pages of the longest context].
  // Set when drafts are verified: several decode rows then hold positions of one sequence, and each must see the cache
  // entries that the rows before it append in the same call.
  bool rows_share_sequences = false;
  // Device: [decode_rows, kSharedPrefixWords], aligned to 16 bytes, which Backend::FindSharedPrefixes has filled for
  // these rows and this page table. Rows may have become padding since. Optional.
  int32_t* shared_prefixes = nullptr;
};

// Which two channels rotary position embedding (RoPE) rotates together: i and i + width / 2, or 2i and 2i + 1.
enum class RopePairing { kHalfSplit, kAdjacent };

struct Rope {
  View table;  // F32 [positions, width]: width / 2 cosines, then as many sines.
  RopePairing pairing = RopePairing::kHalfSplit;
};

// Each `cache` below is [pages * kPageSize, width] in the activation type. A back end chooses the layout inside a page.
// Entries past a sequence's end may hold anything, NaN included.

// Grouped-query attention. In order: apply RMSNorm to each Q and K head, clip, apply RoPE, append K and V to the cache,
// and attend.
struct AttentionArgs {
  View qkv;  // [rows, (heads + 2 * kv_heads) * head_dim]: Q, K, V. May be overwritten.
  int heads = 0;
  int kv_heads = 0;
  int head_dim = 0;  // Even. If `rope` is narrower, it covers the first channels of each head.
  View q_norm;       // [1, head_dim] RMSNorm weights, both or neither.
  View k_norm;
  float eps = 0;
  float clip = 0;  // If positive, Q, K and V are clamped to [-clip, clip].
  Rope rope;       // Optional.
  float scale = 0;
  // A sliding window: if positive, a row sees only this many positions, its own included. Pages that lie wholly before
  // the window of a sequence's first row in the step are never read, and neither are their page table entries.
  int window = 0;
  // Width 2 * kv_heads * head_dim. It may also be F8_E4M3: K and V are then rounded to that, with no scale, before any
  // row uses them.
  View cache;
  View out;  // [rows, heads * head_dim]
  // Attention sinks, F32 [1, heads]. Each is one more score in its head's softmax, which is not multiplied by `scale`
  // and has no value vector. Optional.
  View sinks;
  float norm_offset = 0;  // As NormArgs::weight_offset, for `q_norm` and `k_norm`.
  // An output gate: in `qkv` each Q head is followed by head_dim more columns, whose sigmoids multiply its output.
  bool gated = false;

  // Where a head starts in `qkv`. `head` numbers the Q heads first, then K, then V.
  constexpr int ColumnOf(int head) const { return (head + (!gated ? 0 : head < heads ? head : heads)) * head_dim; }
};

// Multi-head latent attention (MLA). The cache holds one latent vector and one RoPE key for each token, and kv_b maps a
// latent to each head's key and value. "nope" is the part of a query or key that RoPE leaves alone. In order: apply
// RoPE, append to the cache, and attend.
struct LatentAttentionArgs {
  View q;       // [rows, heads * (nope_dim + rope width)], each head [nope | rope]. May be overwritten.
  View latent;  // [rows, kv_b.in() + rope width]: the normalised latent, then the unrotated key. May be overwritten.
  int heads = 0;
  int nope_dim = 0;
  int value_dim = 0;
  Weight kv_b;    // [heads * (nope_dim + value_dim), latent width], each head [key | value]. Plain or block FP8.
  LoraArgs lora;  // The adapters on kv_b. They have one part, unsharded factors, no bias and no reducer.
  Rope rope;
  float scale = 0;
  View cache;  // As wide as `latent`.
  View out;    // [rows, heads * value_dim]
  // For sparse attention: I32 [rows, top-k], the output of Backend::Select. A row attends only to these positions.
  // Optional.
  View selection;
};

}  // namespace moiety
