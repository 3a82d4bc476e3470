// How an operation finds the LoRA adapter of each row.
//
// An adapted product is y = W x + B (scale * A x). Computing scale * A x is the "shrink" stage, and multiplying that by
// B is the "expand" stage. Each row names an adapter slot, and a table on the device holds one LoraFactors record for
// each adapter slot and matrix.
#pragma once

#include <array>
#include <cstdint>

#include "core/view.h"

namespace moiety {

inline constexpr int kMaxLoraParts = 4;
inline constexpr int kLoraRankAlignment = 8;
inline constexpr int kMaxLoraRank = 512;

// This rank's shard of one adapter's factors for one matrix. The record lives in device memory, so loading another
// adapter needs no new CUDA graph. A record of all zeros means "not adapted", and nothing else is read for it. Below,
// `rank` is the LoRA rank.
//
//   shrunk[a_begin + i] = scale * dot(a[i], x)     for i < a_rows; the rest of shrunk[0, rank) is 0
//   shrunk is summed over ranks, if LoraArgs::reduce is set
//   y[b_begin + j] += dot(b[j], shrunk) + bias[j]  for j < b_rows
//
// `a`, `b` and `replacement` have the base weight's float_type(), are dense, and start on 16 bytes. Several records
// may point at one factor.
struct LoraFactors {
  const void* a = nullptr;      // [a_rows, in]. For an embedding it is transposed: [vocabulary rows, rank].
  const void* b = nullptr;      // [b_rows, rank]
  const float* bias = nullptr;  // [b_rows], already scaled. Optional.
  // A whole matrix to use in place of the base weight, even if `rank` is 0. Optional.
  const void* replacement = nullptr;
  int32_t rank = 0;  // The LoRA rank, padded with zeros to a multiple of kLoraRankAlignment.
  int32_t a_begin = 0;
  int32_t a_rows = 0;
  int32_t b_begin = 0;  // Within this part's outputs.
  int32_t b_rows = 0;
  float scale = 0;
};

// An all-reduce that an operation calls between its stages: it sums a dense F32 matrix over ranks, in place, on the
// device's queue. The operation must call it the same number of times and with the same layout on every rank, and must
// have written every element.
class Reducer {
 public:
  virtual ~Reducer() = default;
  virtual void Sum(View values) = 0;
};

struct LoraArgs {
  const LoraFactors* table = nullptr;  // Device: [adapter slots][experts, or 1][parts]. If null, no adapter is applied.
  // Device: [rows], each row's adapter slot or -1. Linear reads them early: see AttentionBatch.
  const int32_t* row_slots = nullptr;
  int slots = 0;     // The number of adapter slots.
  int max_rank = 0;  // No record has a greater LoRA rank.
  int parts = 1;     // Matrices that are stacked in the weight, such as Q, K and V.
  std::array<int32_t, kMaxLoraParts + 1> part_begin = {};  // Part p has the outputs [part_begin[p], part_begin[p + 1]).
  // Whether a record may have a replacement. If so, `parts` is 1 and the weight is not quantised.
  bool replaces = false;
  Reducer* reduce = nullptr;
  int matrices = 0;  // The length of the table's expert axis, or 0 if that is the weight's own count of experts.

  explicit operator bool() const { return table != nullptr; }
};

}  // namespace moiety
