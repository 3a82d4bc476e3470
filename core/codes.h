// Rounding to FP8 and MXFP4 codes, and the choice of their scales. These are constexpr so that CUDA kernels can call
// them too, and get the same bits as the host.
#pragma once

#include <bit>
#include <cfloat>
#include <cstdint>

#include "core/quantise.h"

namespace moiety {

inline constexpr float kLargestE2m1 = 6;

constexpr float Magnitude(float value) { return std::bit_cast<float>(std::bit_cast<uint32_t>(value) & 0x7fffffffU); }

// Rounds to the nearest code, ties to even, of a small float format whose smallest normal number is 2^kLeastExponent.
// It saturates at `largest`.
template <int kExponentBits, int kMantissaBits, int kLeastExponent>
constexpr uint8_t NearestCode(float value, float largest) {
  constexpr int kDropped = 23 - kMantissaBits;
  constexpr uint32_t kLeastNormal = (127 + kLeastExponent) << 23;
  const uint32_t sign = std::bit_cast<uint32_t>(value) >> 31 << (kExponentBits + kMantissaBits);
  const float magnitude = Magnitude(value) < largest ? Magnitude(value) : largest;
  const auto bits = std::bit_cast<uint32_t>(magnitude);
  if (bits < kLeastNormal) {
    // Adding kShifter makes the FPU do the rounding: the lowest bit of the sum is worth exactly one subnormal step of
    // the small format.
    constexpr auto kShifter = std::bit_cast<float>(kLeastNormal + (kDropped << 23));
    return static_cast<uint8_t>(std::bit_cast<uint32_t>(magnitude + kShifter) | sign);
  }
  // Adding just under half of the last kept bit, and one more if that bit is odd, makes the shift round to even. The
  // rest turns F32's exponent bias into the small format's.
  const uint32_t rounded = bits + (1U << (kDropped - 1)) - 1 + (bits >> kDropped & 1);
  return static_cast<uint8_t>((((rounded - kLeastNormal) >> kDropped) + (1U << kMantissaBits)) | sign);
}

constexpr uint8_t NearestE4m3(float value) { return NearestCode<4, 3, -6>(value, kLargestE4m3); }
constexpr uint8_t NearestE2m1(float value) { return NearestCode<2, 1, 0>(value, kLargestE2m1); }

// The least scale that clips no value of a block whose largest magnitude is given. MXFP4's are always powers of two.
constexpr float ScaleFor(float largest, WeightFormat format, bool power_of_two) {
  const bool fp8 = format == WeightFormat::kFp8;
  const float exact = largest / (fp8 ? float{kLargestE4m3} : float{kLargestE2m1});
  const float scale = exact < FLT_MIN ? FLT_MIN : exact;
  if (fp8 && !power_of_two) return scale;
  return std::bit_cast<float>((std::bit_cast<uint32_t>(scale) + 0x7fffffU) & 0x7f800000U);
}

// How many of the one or two codes in a byte differ.
constexpr int ChangedCodes(uint8_t before, uint8_t after, WeightFormat format) {
  const int difference = before ^ after;
  if (format == WeightFormat::kFp8) return int{difference != 0};
  return int{(difference & 0x0f) != 0} + int{(difference & 0xf0) != 0};
}

// For a scale that is a power of two.
constexpr uint8_t EncodeE8m0(float scale) { return static_cast<uint8_t>(std::bit_cast<uint32_t>(scale) >> 23); }

constexpr float DecodeE8m0(uint8_t byte) {
  return std::bit_cast<float>(byte == 255 ? 0x7fc00000U : byte == 0 ? 0x00400000U : uint32_t{byte} << 23);
}

}  // namespace moiety
