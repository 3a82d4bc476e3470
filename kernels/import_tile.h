// The work of an Import, written once for both back ends. It is cut into tiles of 128 x 128 source elements, so that no
// block of a packed format spans two. A team of lanes does one tile: a warp on a GPU, and a single lane on the CPU.
#pragma once

#include <bit>
#include <cfloat>
#include <cstdint>

#include "core/codes.h"
#include "kernels/importer.h"

#ifdef __CUDACC__
#define MOIETY_ON_DEVICE __device__
#else
#define MOIETY_ON_DEVICE
#endif

namespace moiety {

// The source elements that an import's target stands for, and the tiles that they touch.
class ImportTiles {
 public:
  static constexpr int64_t kSize = kFp8Group;

  struct Span {
    int64_t begin = 0;
    int64_t end = 0;
  };

  constexpr explicit ImportTiles(const Import& import) {
    const bool quantise = import.quantise_to != WeightFormat::kPlain;
    const bool scales = quantise && import.kind == ImportKind::kScales;
    const int height = scales ? import.block_rows : 1;
    const int width = scales ? GroupSize(import.quantise_to) : InputsPerElement(import.quantise_to);
    rows_ = {import.first_row * height, (import.first_row + import.target.rows) * height};
    cols_ = {import.first_col * width, (import.first_col + import.target.cols) * width};
  }

  constexpr int64_t count() const { return Count(rows_) * Count(cols_); }
  constexpr Span Rows(int64_t tile) const { return Part(rows_, tile / Count(cols_)); }
  constexpr Span Cols(int64_t tile) const { return Part(cols_, tile % Count(cols_)); }

  static constexpr Span Overlap(Span a, Span b) {
    return {a.begin > b.begin ? a.begin : b.begin, a.end < b.end ? a.end : b.end};
  }

 private:
  static constexpr int64_t Count(Span span) { return CeilDiv(span.end, kSize) - span.begin / kSize; }
  static constexpr Span Part(Span span, int64_t number) {
    const int64_t begin = (span.begin / kSize + number) * kSize;
    return Overlap(span, {begin, begin + kSize});
  }

  Span rows_;
  Span cols_;
};

// One lane's part of a tile. `Team` has the constant kLanes, and the static functions Lane(), Max(value) over all
// lanes, FromHalf(bits) and ToBf16(value).
template <typename Team>
class TileImport {
 public:
  MOIETY_ON_DEVICE explicit TileImport(const Import& import) : import_(import) {}

  // Of all tiles that this lane has worked on.
  MOIETY_ON_DEVICE ImportResult result() const { return result_; }

  MOIETY_ON_DEVICE void Run(int64_t tile) {
    const ImportTiles tiles(import_);
    const Span rows = tiles.Rows(tile);
    const Span cols = tiles.Cols(tile);
    if (import_.quantise_to == WeightFormat::kPlain) {
      for (int64_t row = rows.begin; row < rows.end; ++row) {
        for (int64_t col = cols.begin + Team::Lane(); col < cols.end; col += Team::kLanes) ConvertElement(row, col);
      }
      return;
    }
    const int height = import_.block_rows;
    const int width = GroupSize(import_.quantise_to);
    for (int64_t top = rows.begin / height * height; top < rows.end; top += height) {
      for (int64_t left = cols.begin / width * width; left < cols.end; left += width) {
        const Span block_rows = ImportTiles::Overlap({top, top + height}, {0, import_.source_rows});
        const Span block_cols = ImportTiles::Overlap({left, left + width}, {0, import_.source_cols});
        const float scale = ScaleOf(block_rows, block_cols);
        const Span own_rows = ImportTiles::Overlap(block_rows, rows);
        const Span own_cols = ImportTiles::Overlap(block_cols, cols);
        if (import_.target.dtype == DType::kI32) {
          StoreCodes<uint32_t>(own_rows, own_cols, scale);
        } else if (import_.kind == ImportKind::kCodes) {
          StoreCodes<uint8_t>(own_rows, own_cols, scale);
        } else if (Team::Lane() == 0) {
          StoreScale(top / height, left / width, scale);
        }
      }
    }
  }

 private:
  using Span = ImportTiles::Span;

  template <typename T>
  MOIETY_ON_DEVICE T Load(int64_t row, int64_t col) const {
    return static_cast<const T*>(import_.source)[row * import_.row_step + col * import_.col_step];
  }

  MOIETY_ON_DEVICE float LoadFloat(int64_t row, int64_t col) const {
    const DType type = import_.source_type;
    if (type == DType::kBF16) return std::bit_cast<float>(uint32_t{Load<uint16_t>(row, col)} << 16);
    if (type == DType::kF32) return Load<float>(row, col);
    if (type == DType::kF16) return Team::FromHalf(Load<uint16_t>(row, col));
    if (type == DType::kF64) return static_cast<float>(Load<double>(row, col));
    return DecodeE8m0(Load<uint8_t>(row, col));
  }

  // `view` has the target's shape, and `row` and `col` count in the whole matrix.
  template <typename Bits>
  MOIETY_ON_DEVICE Bits& At(const View& view, int64_t row, int64_t col) const {
    return static_cast<Bits*>(view.data)[(row - import_.first_row) * view.stride + col - import_.first_col];
  }

  template <typename Bits>
  MOIETY_ON_DEVICE void Store(int64_t row, int64_t col, Bits bits, bool good) {
    result_.bad_value |= !good;
    Bits& place = At<Bits>(import_.target, row, col);
    if (import_.compare) {
      result_.differs |= place != bits;
    } else {
      place = bits;
    }
  }

  MOIETY_ON_DEVICE void StoreScale(int64_t row, int64_t col, float scale) {
    if (import_.target.dtype == DType::kBF16) {
      const uint16_t bits = Team::ToBf16(scale);
      return Store(row, col, bits, Magnitude(std::bit_cast<float>(uint32_t{bits} << 16)) <= kLargestScale);
    }
    const bool good = Magnitude(scale) <= kLargestScale;
    if (import_.target.dtype == DType::kF32) return Store(row, col, std::bit_cast<uint32_t>(scale), good);
    Store(row, col, EncodeE8m0(scale), good);
  }

  MOIETY_ON_DEVICE void ConvertElement(int64_t row, int64_t col) {
    const DType stored = import_.target.dtype;
    if (import_.kind == ImportKind::kScales) {
      StoreScale(row, col, LoadFloat(row, col));
    } else if (stored == DType::kBF16) {
      const uint16_t bits = Team::ToBf16(LoadFloat(row, col));
      Store(row, col, bits, (bits & 0x7f80) != 0x7f80);
    } else if (import_.kind == ImportKind::kFloats) {
      const float value = LoadFloat(row, col);
      Store(row, col, std::bit_cast<uint32_t>(value), Magnitude(value) <= FLT_MAX);
    } else if (import_.kind == ImportKind::kCodes && stored == DType::kI32) {
      Store(row, col, Load<uint32_t>(row, col), /*good=*/true);
    } else if (import_.kind == ImportKind::kCodes) {
      const auto code = Load<uint8_t>(row, col);
      Store(row, col, code, stored != DType::kF8E4M3 || (code & 0x7f) != 0x7f);
    } else {
      const int64_t index = import_.source_type == DType::kI64 ? Load<int64_t>(row, col) : Load<int32_t>(row, col);
      Store(row, col, static_cast<int32_t>(index), index >= 0 && index < import_.index_limit);
    }
  }

  // Reads the whole block, even where the target holds only a part, so that the result does not depend on the layout.
  MOIETY_ON_DEVICE float ScaleOf(Span rows, Span cols) {
    float largest = 0;
    for (int64_t row = rows.begin; row < rows.end; ++row) {
      for (int64_t col = cols.begin + Team::Lane(); col < cols.end; col += Team::kLanes) {
        const float magnitude = Magnitude(LoadFloat(row, col));
        const bool finite = magnitude <= FLT_MAX;
        result_.source_not_finite |= !finite;
        if (magnitude > largest) largest = magnitude;
      }
    }
    largest = Team::Max(largest);
    if (import_.quantise_to == WeightFormat::kInt4) {  // Its blocks have one row.
      float distance = 0;
      for (int64_t col = cols.begin + Team::Lane(); col < cols.end; col += Team::kLanes) {
        const float own = DistanceFromFullInt4(LoadFloat(rows.begin, col), largest);
        if (own > distance) distance = own;
      }
      largest = Int4Range(largest, Team::Max(distance));
    }
    return ScaleFor(largest, import_.quantise_to, import_.power_of_two);
  }

  template <typename Element>
  MOIETY_ON_DEVICE void StoreCodes(Span rows, Span cols, float scale) {
    const WeightFormat format = import_.quantise_to;
    const int inputs = InputsPerElement(format);
    const Span elements = {cols.begin / inputs, cols.end / inputs};
    for (int64_t row = rows.begin; row < rows.end; ++row) {
      for (int64_t col = elements.begin + Team::Lane(); col < elements.end; col += Team::kLanes) {
        Element codes = 0;
        for (int i = 0; i < inputs; ++i)
          codes |= uint32_t{NearestCodeOf(format, LoadFloat(row, col * inputs + i) / scale)} << 4 * i;
        if (import_.old_codes.data != nullptr) {
          result_.changed_codes += ChangedCodes(At<Element>(import_.old_codes, row, col), codes, format);
        }
        Store(row, col, codes, /*good=*/true);
      }
    }
  }

  const Import import_;
  ImportResult result_;
};

}  // namespace moiety
