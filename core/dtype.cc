#include "core/dtype.h"

#include <array>
#include <cstring>

#include "core/status.h"

namespace moiety {
namespace {

struct Traits {
  const char* name;
  int64_t size;
};

// In the order of DType.
constexpr std::array<Traits, 13> kTraits = {{{"F32", 4},
                                             {"BF16", 2},
                                             {"F16", 2},
                                             {"F64", 8},
                                             {"I32", 4},
                                             {"I64", 8},
                                             {"I16", 2},
                                             {"I8", 1},
                                             {"U8", 1},
                                             {"BOOL", 1},
                                             {"F8_E4M3", 1},
                                             {"F8_E5M2", 1},
                                             {"F8_E8M0", 1}}};

template <typename T>
T LoadUnaligned(const void* data, int64_t index) {
  T value;
  std::memcpy(&value, static_cast<const char*>(data) + index * sizeof(T), sizeof(T));
  return value;
}

float HalfToFloat(uint16_t half) {
  const uint32_t magnitude = (half & 0x7fffU) << 13;
  // Scaling by 2^112 rebiases the exponent, and normalises subnormals.
  const float value = (half & 0x7c00U) == 0x7c00U ? std::bit_cast<float>(magnitude | 0x7f800000U)
                                                  : std::bit_cast<float>(magnitude) * 0x1p112F;
  return (half & 0x8000U) != 0 ? -value : value;
}

template <typename Stored, typename Widen>
void ConvertFrom(const void* source, void* destination, DType to, int64_t count, Widen widen) {
  if (to == DType::kF32) {
    auto* out = static_cast<float*>(destination);
    for (int64_t i = 0; i < count; ++i) out[i] = widen(LoadUnaligned<Stored>(source, i));
  } else {
    auto* out = static_cast<uint16_t*>(destination);
    for (int64_t i = 0; i < count; ++i) out[i] = FloatToBf16(widen(LoadUnaligned<Stored>(source, i)));
  }
}

template <typename Bits>
bool NoFullExponent(const void* data, int64_t count, Bits exponent) {
  // Adding 1 to an exponent carries into the sign's bit only if the exponent is all ones.
  const auto one = static_cast<Bits>(exponent & -exponent);
  Bits sums = 0;
#pragma GCC unroll 4
  for (int64_t i = 0; i < count; ++i) sums |= static_cast<Bits>((LoadUnaligned<Bits>(data, i) & exponent) + one);
  return (sums & (exponent + one)) == 0;
}

}  // namespace

int64_t SizeOf(DType dtype) { return kTraits[static_cast<size_t>(dtype)].size; }

const char* NameOf(DType dtype) { return kTraits[static_cast<size_t>(dtype)].name; }

std::optional<DType> ParseDType(const std::string& name) {
  for (size_t i = 0; i < kTraits.size(); ++i) {
    if (name == kTraits[i].name) return static_cast<DType>(i);
  }
  return std::nullopt;
}

bool IsPlainFloat(DType dtype) {
  return dtype == DType::kF32 || dtype == DType::kBF16 || dtype == DType::kF16 || dtype == DType::kF64;
}

void Convert(const void* source, DType from, void* destination, DType to, int64_t count) {
  MOIETY_CHECK(IsPlainFloat(from) && (to == DType::kF32 || to == DType::kBF16), NameOf(from), " to ", NameOf(to));
  if (count == 0) return;
  if (from == to) {
    std::memcpy(destination, source, count * SizeOf(to));
  } else if (from == DType::kF32) {
    ConvertFrom<float>(source, destination, to, count, [](float value) { return value; });
  } else if (from == DType::kBF16) {
    ConvertFrom<uint16_t>(source, destination, to, count, [](uint16_t bits) { return Bf16ToFloat(bits); });
  } else if (from == DType::kF16) {
    ConvertFrom<uint16_t>(source, destination, to, count, [](uint16_t bits) { return HalfToFloat(bits); });
  } else {
    ConvertFrom<double>(source, destination, to, count, [](double value) { return static_cast<float>(value); });
  }
}

bool AllFinite(const void* data, DType dtype, int64_t count) {
  MOIETY_CHECK(IsPlainFloat(dtype), NameOf(dtype));
  if (dtype == DType::kF32) return NoFullExponent<uint32_t>(data, count, 0x7f800000U);
  if (dtype == DType::kF64) return NoFullExponent<uint64_t>(data, count, 0x7ff0000000000000U);
  return NoFullExponent<uint16_t>(data, count, dtype == DType::kBF16 ? 0x7f80 : 0x7c00);
}

}  // namespace moiety
