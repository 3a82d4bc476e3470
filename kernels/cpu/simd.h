// Vectorised matrix products and row functions, on one thread, with the instruction set chosen at run time.
//
// Each output depends, bit for bit, only on the values that it is computed from, and never on the other rows or columns
// of the call. That is what makes the CPU back end deterministic.
#pragma once

#include <cstdint>
#include <span>

#include "core/view.h"
#include "kernels/dense_args.h"

namespace moiety::cpu {

// Multiply is fastest when its input rows and its output columns are multiples of these.
inline constexpr int kTileRows = 6;
inline constexpr int kTileCols = 4;

// How many floats PackRow writes for a row of `cols`: it pads to whole cache lines.
constexpr int64_t PackedSize(int64_t cols) { return RoundUp(cols, 32); }

// Multiply takes long rows in nearly equal passes of this many columns, so that a tile's inputs fit the L1 cache.
constexpr int64_t PassDepth(int64_t cols) {
  return cols <= 1024 ? 1024 : PackedSize(CeilDiv(cols, CeilDiv(cols, 1024)));
}

// Copies `x` into the element order in which Multiply reads weights of type `weights`, and pads it with zeros. For
// BF16, each run of two vectors gets its even elements first and then its odd ones.
void PackRow(const float* x, int64_t cols, DType weights, float* packed);

// out[r, j] = dot(packed_rows[r], weight[j]), or += if `accumulate`. `weight` is F32 or BF16.
void Multiply(std::span<const float* const> packed_rows, const View& weight, bool accumulate, const View& out);

// out += a b, adding b's rows in order. `b` is F32 or BF16.
void AddProduct(const View& a, const View& b, const View& out);

// The largest of `x`, or -inf if `count` is 0. A NaN may be either skipped or returned.
float Largest(const float* x, int64_t count);
// out = exp((x - top) * scale), whose exponent must not be positive. Results below e^-80 become 0. Returns the sum of
// `out`, which may be `x`.
float Exponentials(const float* x, int64_t count, float top, float scale, float* out);
float SumOfSquares(const float* x, int64_t count);
// out = activation(gate, up). `out` may be `gate`.
void Activate(const Activation& activation, const float* gate, const float* up, int64_t count, float* out);

}  // namespace moiety::cpu
