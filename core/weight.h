// The layout of weight matrices in memory, plain or quantised, as kernels read them.
#pragma once

#include "core/view.h"

namespace moiety {

// A packed (quantised) format stores each value as a small code. Its real value is the code times a scale, which a
// group of neighbouring input columns shares.
enum class WeightFormat : uint8_t {
  kPlain,  // BF16, or on the CPU also F32.
  kFp8,    // F8_E4M3 codes. F32 scales.
  kMxfp4,  // U8: two E2M1 codes, the even input in the low nibble. F8_E8M0 scales. Rows are whole groups.
  kInt4,   // I32: eight codes, the first input in the lowest nibble. Nibble n means n - 8. BF16 scales. Whole groups.
};

inline constexpr int kFp8Group = 128;
inline constexpr int kMxfp4Group = 32;
inline constexpr int kInt4Group = kMxfp4Group;
// Kernels take no scale of a greater magnitude.
inline constexpr float kLargestScale = 0x1p32F;

// Whether a code is a nibble. Both such formats have groups of 32 inputs, in the same order.
constexpr bool HasFourBits(WeightFormat format) {
  return format == WeightFormat::kMxfp4 || format == WeightFormat::kInt4;
}
// The inputs that one element of Weight::values holds.
constexpr int InputsPerElement(WeightFormat format) {
  return format == WeightFormat::kInt4 ? 8 : format == WeightFormat::kMxfp4 ? 2 : 1;
}

// The next five functions take a packed format. GroupSize is the number of input columns that share a scale.
constexpr int GroupSize(WeightFormat format) { return format == WeightFormat::kFp8 ? kFp8Group : kMxfp4Group; }
constexpr DType CodeType(WeightFormat format) {
  return format == WeightFormat::kFp8 ? DType::kF8E4M3 : format == WeightFormat::kInt4 ? DType::kI32 : DType::kU8;
}
constexpr DType ScaleType(WeightFormat format) {
  return format == WeightFormat::kFp8 ? DType::kF32 : format == WeightFormat::kInt4 ? DType::kBF16 : DType::kF8E8M0;
}
// The columns of Weight::values and of Weight::scales for `in` inputs. With four bits, a row's scales are padded to a
// multiple of 8, so that a GPU can copy them; the padding is never read.
constexpr int64_t CodeCols(WeightFormat format, int64_t in) { return in / InputsPerElement(format); }
constexpr int64_t ScaleCols(WeightFormat format, int64_t in) {
  return format == WeightFormat::kFp8 ? CeilDiv(in, kFp8Group) : RoundUp(in / kMxfp4Group, 8);
}

// `count` dense matrices [out, in], one after the other (one for each expert slot, say), in the checkpoint's own
// orientation: y = W x. In a packed format, W[r, c] = code[r, c] * scales[r / scale_rows, c / GroupSize(format())],
// where r is counted through all the matrices.
struct Weight {
  View values;  // [count * out, CodeCols(format(), in)]. Its type gives the format.
  int64_t count = 1;
  // The members below apply only to packed formats.
  View scales;  // Dense [CeilDiv(count * out, scale_rows), ScaleCols(format(), in)].
  // How many consecutive rows share their scales; 1 for MXFP4 and INT4. A checkpoint's FP8 blocks have 128 rows. If a
  // fused projection, a rank's shard or an expert begins in the middle of such a block, this is a smaller power of two,
  // and each block's scales are repeated to match.
  int scale_rows = 1;
  DType factor_type = DType::kBF16;  // See float_type().

  explicit operator bool() const { return static_cast<bool>(values); }
  constexpr WeightFormat format() const {
    if (values.dtype == DType::kF8E4M3) return WeightFormat::kFp8;
    if (values.dtype == DType::kI32 && scales.dtype == DType::kBF16) return WeightFormat::kInt4;  // Else indices.
    return values.dtype == DType::kU8 ? WeightFormat::kMxfp4 : WeightFormat::kPlain;
  }
  constexpr bool packed() const { return format() != WeightFormat::kPlain; }
  // The element type of the LoRA factors that are applied with this weight.
  constexpr DType float_type() const { return packed() ? factor_type : values.dtype; }
  constexpr int64_t out() const { return values.rows / count; }
  constexpr int64_t in() const { return values.cols * InputsPerElement(format()); }

  // A range of rows, counted through all the matrices, as a single matrix. `begin` must be a multiple of scale_rows.
  Weight Rows(int64_t begin, int64_t rows) const {
    return {values.Rows(begin, rows), 1, packed() ? scales.Rows(begin / scale_rows, CeilDiv(rows, scale_rows)) : View{},
            scale_rows, factor_type};
  }
};

}  // namespace moiety
