// How kernels find adapter factors.
#pragma once

#include <array>
#include <cstdint>

#include "core/view.h"

namespace moiety {

inline constexpr int kMaxLoraParts = 3;
inline constexpr int kLoraRankAlignment = 8;
inline constexpr int kMaxLoraRank = 512;

// One adapter's factors for one matrix, as this rank holds them. It lives in device memory, so an adapter changes
// without a new graph. All zeros means "not adapted": such a row costs no reads beyond this record.
//
//   shrunk[a_begin + i] = scale * dot(a[i], x)     for i < a_rows; the rest of shrunk[0, rank) is 0
//   shrunk is summed over ranks, if LoraArgs::reduce is set
//   y[b_begin + j] += dot(b[j], shrunk) + bias[j]  for j < b_rows
//
// `a`, `b` and `replacement` have the base weight's float_type(), are dense, and start on 16 bytes. Several records
// may point at one factor.
struct LoraFactors {
  const void* a = nullptr;            // [a_rows, in]. For an embedding it is transposed: [vocabulary rows, rank].
  const void* b = nullptr;            // [b_rows, rank]
  const float* bias = nullptr;        // [b_rows], already scaled. Optional.
  const void* replacement = nullptr;  // Read in place of the base weight, whatever `rank` is. Optional.
  int32_t rank = 0;                   // Zero-padded to a multiple of kLoraRankAlignment.
  int32_t a_begin = 0;
  int32_t a_rows = 0;
  int32_t b_begin = 0;  // Within this part's outputs.
  int32_t b_rows = 0;
  float scale = 0;
};

// Sums a dense F32 matrix over ranks, in place, on the device's queue. An operation calls it between its stages, the
// same number of times and with the same layout on every rank, and with every element written.
class Reducer {
 public:
  virtual ~Reducer() = default;
  virtual void Sum(View values) = 0;
};

struct LoraArgs {
  const LoraFactors* table = nullptr;  // Device: [slots][experts, or 1][parts]. Null: no adapter stage runs.
  const int32_t* row_slots = nullptr;  // Device: [rows], each an adapter slot or -1. Equal slots tend to be adjacent.
  int slots = 0;
  int max_rank = 0;  // No record's rank is greater.
  int parts = 1;     // Matrices that are stacked in the weight, such as Q, K and V.
  std::array<int32_t, kMaxLoraParts + 1> part_begin = {};  // Part p has the outputs [part_begin[p], part_begin[p + 1]).
  bool replaces = false;  // A record may have a replacement. Then parts is 1, and the weight plain.
  Reducer* reduce = nullptr;
  int matrices = 0;  // The table's experts, if it has more than the weight.

  explicit operator bool() const { return table != nullptr; }
};

}  // namespace moiety
