#include "core/quantise.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>
#include <span>
#include <vector>

#include "core/codes.h"
#include "core/status.h"

namespace moiety {
namespace {

constexpr int kE8m0Bias = 127;

// Chooses and stores the scales of one block of rows. `largest` holds the largest magnitude in each group of inputs,
// and is overwritten with the groups' scales.
void ChooseScales(std::vector<float>& largest, WeightFormat format, bool power_of_two, const View& scales) {
  std::fill_n(scales.as<uint8_t>(), scales.bytes(), 0);  // The row may end in padding.
  for (float& value : largest) value = ScaleFor(value, format, power_of_two);
  if (format == WeightFormat::kMxfp4) {
    std::ranges::transform(largest, scales.as<uint8_t>(), EncodeE8m0);
  } else {
    Convert(largest.data(), DType::kF32, scales.data, scales.dtype, std::ssize(largest));
  }
}

void NarrowInt4Ranges(const std::vector<float>& row, std::vector<float>& largest) {
  for (size_t group = 0; group < largest.size(); ++group) {
    float distance = 0;
    for (const float value : std::span(row).subspan(group * kInt4Group, kInt4Group))
      distance = std::max(distance, DistanceFromFullInt4(value, largest[group]));
    largest[group] = Int4Range(largest[group], distance);
  }
}

void EncodeRow(const std::vector<float>& row, const std::vector<float>& scales, WeightFormat format, uint8_t* codes) {
  if (format == WeightFormat::kFp8) {
    for (size_t c = 0; c < row.size(); ++c) codes[c] = FloatToE4m3(row[c] / scales[c / kFp8Group]);
    return;
  }
  for (size_t c = 0; c < row.size(); c += 2) {
    const float scale = scales[c / kMxfp4Group];
    codes[c / 2] = NearestCodeOf(format, row[c] / scale) | NearestCodeOf(format, row[c + 1] / scale) << 4;
  }
}

template <typename T, typename Decode>
std::array<T, 256> ByteTable(Decode decode) {
  std::array<T, 256> table = {};
  for (int byte = 0; byte < 256; ++byte) table[byte] = decode(static_cast<uint8_t>(byte));
  return table;
}

void DequantiseFp8(const uint8_t* codes, const float* scales, int64_t in, float* out) {
  static const auto kValues = ByteTable<float>(E4m3ToFloat);
  for (int64_t begin = 0; begin < in; begin += kFp8Group) {
    const float scale = scales[begin / kFp8Group];
    const int64_t end = std::min(in, begin + kFp8Group);
    for (int64_t c = begin; c < end; ++c) out[c] = kValues[codes[c]] * scale;
  }
}

float Int4ToFloat(uint8_t code) { return static_cast<float>(code - kInt4Zero); }

template <auto kCodeToFloat, auto kScaleToFloat, typename Scale>
void DequantiseNibbles(const uint8_t* codes, const Scale* scales, int64_t in, float* out) {
  using Pair = std::array<float, 2>;
  static const auto kPairs = ByteTable<Pair>([](uint8_t byte) {
    return Pair{kCodeToFloat(byte & 15), kCodeToFloat(byte >> 4)};
  });
  for (int64_t begin = 0; begin < in; begin += kMxfp4Group) {
    const float scale = kScaleToFloat(scales[begin / kMxfp4Group]);
    float* group = out + begin;
    for (int64_t i = 0; i < kMxfp4Group / 2; ++i)
      std::memcpy(group + 2 * i, &kPairs[codes[begin / 2 + i]], sizeof(Pair));
    for (int i = 0; i < kMxfp4Group; ++i) group[i] *= scale;
  }
}

}  // namespace

float E4m3ToFloat(uint8_t code) {
  const int exponent = code >> 3 & 15;
  const int mantissa = (code & 7) + (exponent > 0 ? 8 : 0);
  const float magnitude =
      (code & 0x7f) == 0x7f ? NAN : std::ldexp(static_cast<float>(mantissa), std::max(exponent, 1) - 10);
  return code >= 0x80 ? -magnitude : magnitude;
}

uint8_t FloatToE4m3(float value) { return std::isnan(value) ? 0x7f : NearestE4m3(value); }

float E2m1ToFloat(uint8_t code) {
  constexpr std::array<float, 8> kMagnitudes = {0, 0.5F, 1, 1.5F, 2, 3, 4, 6};
  return (code & 8) != 0 ? -kMagnitudes[code & 7] : kMagnitudes[code & 7];
}

float E8m0ToFloat(uint8_t byte) { return DecodeE8m0(byte); }

void DequantiseRow(const Weight& weight, int64_t row, float* out) {
  const View codes = weight.values.Rows(row, 1);
  if (!weight.packed()) return Convert(codes.data, codes.dtype, out, DType::kF32, codes.cols);
  const View scales = weight.scales.Rows(row / weight.scale_rows, 1);
  if (weight.format() == WeightFormat::kFp8) {
    DequantiseFp8(codes.as<uint8_t>(), scales.as<float>(), weight.in(), out);
  } else if (weight.format() == WeightFormat::kInt4) {
    DequantiseNibbles<Int4ToFloat, Bf16ToFloat>(codes.as<uint8_t>(), scales.as<uint16_t>(), weight.in(), out);
    // compressed-tensors multiplies in the scales' type, whatever the model's is.
    for (float& value : std::span(out, weight.in())) value = Bf16ToFloat(FloatToBf16(value));
  } else {
    DequantiseNibbles<E2m1ToFloat, E8m0ToFloat>(codes.as<uint8_t>(), scales.as<uint8_t>(), weight.in(), out);
  }
}

void Quantise(const View& from, const Weight& to, bool power_of_two) {
  MOIETY_CHECK(to.packed() && from.rows == to.values.rows && from.cols == to.in(), "cannot quantise [", from.rows, ", ",
               from.cols, "] into ", NameOf(to.values.dtype), " [", to.values.rows, ", ", to.values.cols, "]");
  const int group_size = GroupSize(to.format());
  std::vector<float> row(from.cols);
  const auto read = [&](int64_t r) { Convert(from.Rows(r, 1).data, from.dtype, row.data(), DType::kF32, from.cols); };
  for (int64_t first = 0; first < from.rows; first += to.scale_rows) {
    const int64_t end = std::min(from.rows, first + to.scale_rows);
    // Holds each group of inputs' largest magnitude, until ChooseScales turns that into its scale.
    std::vector<float> scales(CeilDiv(from.cols, group_size));
    for (int64_t r = first; r < end; ++r) {
      read(r);
      for (int64_t begin = 0; begin < from.cols; begin += group_size) {
        float& largest = scales[begin / group_size];
        for (int64_t c = begin; c < std::min(from.cols, begin + group_size); ++c)
          largest = std::max(largest, std::abs(row[c]));
      }
    }
    if (to.format() == WeightFormat::kInt4) NarrowInt4Ranges(row, scales);  // Its blocks have one row.
    ChooseScales(scales, to.format(), power_of_two, to.scales.Rows(first / to.scale_rows, 1));
    for (int64_t r = first; r < end; ++r) {
      read(r);
      EncodeRow(row, scales, to.format(), to.values.Rows(r, 1).as<uint8_t>());
    }
  }
}

bool AllCodesFinite(const void* codes, int64_t count) {
  uint8_t found = 0;
  for (int64_t i = 0; i < count; ++i)
    found |= static_cast<uint8_t>((static_cast<const uint8_t*>(codes)[i] & 0x7f) == 0x7f);
  return found == 0;
}

bool AllScalesUsable(const void* scales, DType dtype, int64_t count) {
  const auto* bytes = static_cast<const uint8_t*>(scales);
  if (dtype == DType::kF8E8M0) {
    const int largest = kE8m0Bias + std::ilogb(kLargestScale);
    return std::all_of(bytes, bytes + count, [&](uint8_t byte) { return byte <= largest; });
  }
  for (int64_t i = 0; i < count; ++i) {
    float scale = 0;
    Convert(bytes + i * SizeOf(dtype), dtype, &scale, DType::kF32, 1);
    if (!(std::abs(scale) <= kLargestScale)) return false;
  }
  return true;
}

}  // namespace moiety
