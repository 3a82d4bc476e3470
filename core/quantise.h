// Converts between floats and the packed weight formats of core/weight.h, in host memory. A code is the
// stored 8-bit or 4-bit number, before its scale is applied.
#pragma once

#include <cstdint>

#include "core/weight.h"

namespace moiety {

inline constexpr float kLargestE4m3 = 448;

float E4m3ToFloat(uint8_t code);
// Rounds to nearest, ties to even, and saturates. NaN stays NaN.
uint8_t FloatToE4m3(float value);
float E2m1ToFloat(uint8_t code);
// 2^(byte - 127), or NaN for 255.
float E8m0ToFloat(uint8_t byte);

// Writes one row of a weight of any format to `out`, as weight.in() floats. Rows are counted through all of the
// weight's matrices.
void DequantiseRow(const Weight& weight, int64_t row, float* out);

// Fills the codes and scales of `to` from `from`, which holds finite plain floats [to.values.rows, to.in()] and need
// not be aligned. Each block (to.scale_rows rows by one group of inputs) gets the smallest scale that clips no value,
// rounded up to a power of two for MXFP4 or if `power_of_two`. As a result, dequantising a weight and quantising it
// again loses nothing.
void Quantise(const View& from, const Weight& to, bool power_of_two = false);

// False if any of `count` F8_E4M3 codes is NaN.
bool AllCodesFinite(const void* codes, int64_t count);
// False if any of `count` F32, BF16 or F8_E8M0 scales is NaN or beyond kLargestScale. `scales` need not be aligned.
bool AllScalesUsable(const void* scales, DType dtype, int64_t count);

}  // namespace moiety
