// Vectorised arithmetic on one thread, with the instruction set chosen at run time.
// An output's bits depend only on the values that it is computed from, never on the other rows or columns of a call.
#pragma once

#include <cstdint>
#include <span>

#include "core/view.h"
#include "kernels/dense_args.h"

namespace moiety::cpu {

// Multiply is fastest on multiples of these.
inline constexpr int kTileRows = 6;
inline constexpr int kTileCols = 4;

// The floats that PackRow may write: whole cache lines.
constexpr int64_t PackedSize(int64_t cols) { return RoundUp(cols, 32); }

// Multiply takes long rows in even passes over this many columns, so that a tile's inputs fit the first-level cache.
constexpr int64_t PassDepth(int64_t cols) {
  return cols <= 1024 ? 1024 : PackedSize(CeilDiv(cols, CeilDiv(cols, 1024)));
}

// Copies `x` into the order in which Multiply reads weights of type `weights`, and pads it with zeros.
void PackRow(const float* x, int64_t cols, DType weights, float* packed);

// out[r, j] = dot(packed_rows[r], weight[j]), or += if `accumulate`. `weight` is F32 or BF16.
void Multiply(std::span<const float* const> packed_rows, const View& weight, bool accumulate, const View& out);

// out += a b, adding b's rows in order. `b` is F32 or BF16.
void AddProduct(const View& a, const View& b, const View& out);

// Skips NaN or returns it. -inf if `count` is 0.
float Largest(const float* x, int64_t count);
// out = exp((x - top) * scale), which must not exceed 1; it is 0 below e^-80. Returns the sum. `out` may be `x`.
float Exponentials(const float* x, int64_t count, float top, float scale, float* out);
float SumOfSquares(const float* x, int64_t count);
// `out` may be `gate`.
void Activate(const Activation& activation, const float* gate, const float* up, int64_t count, float* out);

}  // namespace moiety::cpu
