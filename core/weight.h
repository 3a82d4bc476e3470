// Weight matrices as kernels read them.
#pragma once

#include "core/view.h"

namespace moiety {

// Packed formats multiply each code by a scale that a group of neighbouring inputs shares.
enum class WeightFormat : uint8_t {
  kPlain,  // BF16, or on the CPU also F32.
  kFp8,    // F8_E4M3 codes. F32 scales.
  kMxfp4,  // U8: two E2M1 codes, the even input in the low nibble. F8_E8M0 scales. Rows are whole groups.
};

inline constexpr int kFp8Group = 128;
inline constexpr int kMxfp4Group = 32;
// Kernels take no scale of a greater magnitude.
inline constexpr float kLargestScale = 0x1p32F;

// The rest of these are for packed formats.
constexpr int GroupSize(WeightFormat format) { return format == WeightFormat::kFp8 ? kFp8Group : kMxfp4Group; }
constexpr DType CodeType(WeightFormat format) { return format == WeightFormat::kFp8 ? DType::kF8E4M3 : DType::kU8; }
constexpr DType ScaleType(WeightFormat format) { return format == WeightFormat::kFp8 ? DType::kF32 : DType::kF8E8M0; }
// The columns of Weight::values and of Weight::scales for `in` inputs. Rows of MXFP4 scales are padded to 8 bytes, so
// that a GPU can copy them; the padding is never read.
constexpr int64_t CodeCols(WeightFormat format, int64_t in) { return format == WeightFormat::kMxfp4 ? in / 2 : in; }
constexpr int64_t ScaleCols(WeightFormat format, int64_t in) {
  return format == WeightFormat::kFp8 ? CeilDiv(in, kFp8Group) : RoundUp(in / kMxfp4Group, 8);
}

// `count` matrices [out, in], dense and one after the other, in the checkpoint's own order; y = W x.
// Packed: W[r, c] = code[r, c] * scales[r / scale_rows, c / GroupSize(format())], with r counted over all matrices.
struct Weight {
  View values;  // [count * out, CodeCols(format(), in)]. Its type gives the format.
  int64_t count = 1;
  // The rest is for packed formats.
  View scales;  // Dense [CeilDiv(count * out, scale_rows), ScaleCols(format(), in)].
  // Rows that share their scales; 1 for MXFP4. A checkpoint's FP8 blocks have 128 rows: where fused parts, shares or
  // experts begin elsewhere, this is a smaller power of two and each block's scales are repeated.
  int scale_rows = 1;
  DType factor_type = DType::kBF16;  // See float_type().

  explicit operator bool() const { return static_cast<bool>(values); }
  constexpr WeightFormat format() const {
    if (values.dtype == DType::kF8E4M3) return WeightFormat::kFp8;
    return values.dtype == DType::kU8 ? WeightFormat::kMxfp4 : WeightFormat::kPlain;
  }
  constexpr bool packed() const { return format() != WeightFormat::kPlain; }
  // The type of the adapter factors that go with this weight.
  constexpr DType float_type() const { return packed() ? factor_type : values.dtype; }
  constexpr int64_t out() const { return values.rows / count; }
  constexpr int64_t in() const { return format() == WeightFormat::kMxfp4 ? 2 * values.cols : values.cols; }

  // Some rows, counted over all matrices, as one matrix. `begin` is a multiple of scale_rows.
  Weight Rows(int64_t begin, int64_t rows) const {
    return {values.Rows(begin, rows), 1, packed() ? scales.Rows(begin / scale_rows, CeilDiv(rows, scale_rows)) : View{},
            scale_rows, factor_type};
  }
};

}  // namespace moiety
