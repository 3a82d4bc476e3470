// Arguments of Backend::Recurrence: all that a Gated DeltaNet or Mamba-2 layer does between its two projections.
//
// Each value head has a matrix S [key_dim, value_dim], zero at first, and shares q and k with the other value heads of
// its key head. (Mamba-2 says C, B and x for q, k and v, "group" for key head, and dt for a.) For each token, q, k and
// v first pass a causal convolution over the last `taps` tokens, and then silu. With step = softplus(a + step_bias):
//
//   Gated delta rule                                  Mamba-2
//   q, k = each over sqrt(its sum of squares + 1e-6)
//   S = exp(-exp(a_log) * step) * S                   S = exp(-exp(a_log) * step) * S
//   S += k (sigmoid(b) * (v - S^T k))^T               S += k (step * v)^T
//   y = S^T q / sqrt(key_dim)                         y = S^T q + skip * v
//   out = norm * rms(y) * silu(z), by value head      out = norm * rms(y * silu(z)), by key head
//
// A sequence's state is its matrices and its latest inputs. States are paged like a KV cache with a sliding window:
// page i of a sequence holds the state after the last token computed so far of positions 64 i to 64 i + 63. A
// sequence's rows in a step, the first at position p, start from the page of p - 1 (from zeros if p is 0), and write
// each page that they fall in. So a page is updated in place until it is full, and from then on it is a snapshot, which
// any number of sequences may start from. A position cannot be computed twice on one page, unless it held a draft.
//
// A page's matrices may be a few tokens out of date. Decode rows store their inputs in the page, and a later step first
// replays the inputs before p that the matrices do not include. So most steps only read the matrices. Stored matrices
// never include a draft that may yet be rejected while the page is still needed, so nothing has to be rolled back.
#pragma once

#include <cstdint>

#include "kernels/attention_args.h"

namespace moiety {

inline constexpr int kStatePageSize = 64;  // Tokens.
// Decode rows store the matrices again once they are this many tokens out of date.
inline constexpr int kStateLag = 7;
inline constexpr float kKeyNormEps = 1e-6F;

enum class RecurrentRule { kGatedDelta, kMamba2 };

// One rank's share of a layer.
struct RecurrentShape {
  RecurrentRule rule = RecurrentRule::kGatedDelta;
  int key_heads = 0;
  int value_heads = 0;  // A multiple of key_heads.
  int key_dim = 0;
  int value_dim = 0;
  int taps = 0;
  int drafts = 0;  // A sequence never has more than 1 + drafts decode rows in a step.
  // Qwen3-Next's order of columns: each key head's q, k, v and z lie together, and so do its b and a.
  bool by_key_head = false;

  bool operator==(const RecurrentShape&) const = default;

  constexpr bool is_delta() const { return rule == RecurrentRule::kGatedDelta; }
  constexpr int group() const { return value_heads / key_heads; }
  constexpr int key_width() const { return key_heads * key_dim; }
  constexpr int value_width() const { return value_heads * value_dim; }
  // How many outputs the norm takes together.
  constexpr int norm_width() const { return (is_delta() ? 1 : group()) * value_dim; }

  // The convolution's channels are all of q, k and v in this order, or for Mamba-2 in the opposite one.
  constexpr int channels() const { return 2 * key_width() + value_width(); }
  constexpr int QueryChannel(int key_head) const {
    return (is_delta() ? 0 : channels() - key_width()) + key_head * key_dim;
  }
  constexpr int KeyChannel(int key_head) const {
    return (is_delta() ? key_width() : value_width()) + key_head * key_dim;
  }
  constexpr int ValueChannel(int head) const { return (is_delta() ? 2 * key_width() : 0) + head * value_dim; }

  // The columns of RecurrenceArgs::x are the channels and then z, or for Mamba-2 z and then the channels.
  constexpr int x_width() const { return channels() + value_width(); }
  constexpr int QueryColumn(int key_head) const {
    return by_key_head ? key_head * (x_width() / key_heads) : first_channel_column() + QueryChannel(key_head);
  }
  constexpr int KeyColumn(int key_head) const {
    return by_key_head ? QueryColumn(key_head) + key_dim : first_channel_column() + KeyChannel(key_head);
  }
  constexpr int ValueColumn(int head) const {
    return by_key_head ? KeyColumn(head / group()) + key_dim + head % group() * value_dim
                       : first_channel_column() + ValueChannel(head);
  }
  constexpr int GateColumn(int head) const {
    return by_key_head ? ValueColumn(head) + group() * value_dim : (is_delta() ? channels() : 0) + head * value_dim;
  }
  constexpr int first_channel_column() const { return is_delta() ? 0 : value_width(); }

  // The columns of RecurrenceArgs::rates are b and then a. Mamba-2 has only a.
  constexpr int rates_width() const { return (is_delta() ? 2 : 1) * value_heads; }
  constexpr int StrengthColumn(int head) const { return by_key_head ? head + head / group() * group() : head; }
  constexpr int StepColumn(int head) const {
    return StrengthColumn(head) + (by_key_head ? group() : rates_width() - value_heads);
  }

  // A page holds the F32 matrices, then for each value head an I32 count of the tokens that its matrix includes,
  // and then a ring of inputs in the activation type. A token's channels and rates are in row position mod ring_rows().
  // The ring is long enough that a step's decode rows overwrite nothing that they read.
  constexpr int ring_rows() const { return taps + kStateLag + 2 * drafts; }
  constexpr int64_t ring_width() const { return RoundUp(channels() + rates_width(), 8); }
  constexpr int key_stride() const { return (key_dim + 3) / 4 * 4; }
  constexpr int64_t matrix_size() const { return int64_t{key_stride()} * value_dim; }
  constexpr int64_t counts_offset() const { return value_heads * matrix_size(); }
  constexpr int64_t ring_offset() const { return RoundUp(counts_offset() + value_heads, 32); }
  // A page's size, in F32 values like the offsets above.
  int64_t PageWidth(DType activations) const {
    return RoundUp(ring_offset() + ring_rows() * ring_width() * SizeOf(activations) / 4, 32);
  }
};

// A sequence's decode rows are consecutive, at consecutive positions, and a sequence has no decode row beside a span.
// Padding rows touch no page, and their output is 0.
struct RecurrenceArgs {
  RecurrentShape shape;
  View x;            // [rows, shape.x_width()]
  View rates;        // [rows, shape.rates_width()]
  View conv_weight;  // Dense [shape.channels(), taps]. The last tap is the token's own.
  View conv_bias;    // [1, shape.channels()]. Optional.
  View a_log;        // F32 [1, value_heads]
  View step_bias;    // F32 [1, value_heads]
  View skip;         // F32 [1, value_heads], for Mamba-2.
  View norm;         // F32 [1, value_dim], or for Mamba-2 [1, shape.value_width()].
  float eps = 0;
  View states;  // F32 [pages, shape.PageWidth()]. A new page may hold anything, NaN included.
  // I32 [sequences, pages]. Within a span, a negative entry skips a page that is not its last: no snapshot is kept
  // there. AttentionBatch's rules on what may write a page table, and on two calls with one cache, apply here too.
  View page_table;
  View out;  // [rows, shape.value_width()]
};

}  // namespace moiety
