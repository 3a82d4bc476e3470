// The sizes of a BF16 matrix that a GPU stores exactly in about 12 bits a value (Device::AllocateTwelveBits).
// cuda/twelve_bits/block.cuh describes the encoding.
#pragma once

#include <cstdint>

namespace moiety {

// The matrix is a row-major grid of blocks.
inline constexpr int kTwelveBitRows = 8;
inline constexpr int kTwelveBitCols = 128;
inline constexpr int kTwelveBitBlockBytes = kTwelveBitRows * kTwelveBitCols * 12 / 8 + 16;
// A block with many outliers also takes an "extension" of this size, which has the other four bits of each value.
inline constexpr int kExtensionBytes = kTwelveBitRows * kTwelveBitCols * 4 / 8;

constexpr bool FitsTwelveBits(int64_t rows, int64_t cols) {
  return rows > 0 && cols > 0 && rows % kTwelveBitRows == 0 && cols % kTwelveBitCols == 0;
}

// Without extensions.
constexpr int64_t TwelveBitBytes(int64_t rows, int64_t cols) {
  return rows / kTwelveBitRows * (cols / kTwelveBitCols) * kTwelveBitBlockBytes;
}

}  // namespace moiety
