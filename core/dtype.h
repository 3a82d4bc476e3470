// The element types of tensors, and conversion between the floating-point ones in host memory.
#pragma once

#include <bit>
#include <cstdint>
#include <optional>
#include <string>

namespace moiety {

enum class DType : uint8_t { kF32, kBF16, kF16, kF64, kI32, kI64, kI16, kI8, kU8, kBool, kF8E4M3, kF8E5M2, kF8E8M0 };

// The bytes of one element.
int64_t SizeOf(DType dtype);

// Names are those of safetensors: "F32", "BF16", ...
const char* NameOf(DType dtype);
std::optional<DType> ParseDType(const std::string& name);

// True for F32, BF16, F16 and F64: the floats that need no scale, and the types that Convert takes.
bool IsPlainFloat(DType dtype);

inline float Bf16ToFloat(uint16_t bits) { return std::bit_cast<float>(static_cast<uint32_t>(bits) << 16); }

// Rounds to nearest, ties to even.
inline uint16_t FloatToBf16(float value) {
  const auto bits = std::bit_cast<uint32_t>(value);
  if ((bits & 0x7fffffffU) > 0x7f800000U) return 0x7fc0;
  return static_cast<uint16_t>((bits + 0x7fffU + ((bits >> 16) & 1U)) >> 16);
}

// Converts `count` host values from any plain float type to F32 or BF16. `source` need not be aligned.
void Convert(const void* source, DType from, void* destination, DType to, int64_t count);

// False if any of `count` host values of a plain float type is NaN or infinite. `data` need not be aligned.
bool AllFinite(const void* data, DType dtype, int64_t count);

}  // namespace moiety
