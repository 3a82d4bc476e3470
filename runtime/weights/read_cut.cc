// ReadCut and CheckValues: they gather an incoming tensor's elements, convert or quantise them to the stored type, and
// check their values.
#include <algorithm>
#include <cstring>

#include "core/quantise.h"
#include "core/text.h"
#include "runtime/weights/loader.h"

namespace moiety {
namespace {

using HostBytes = std::vector<std::byte>;

View ViewIn(HostBytes& memory, DType dtype, int64_t rows, int64_t cols) {
  memory.resize(rows * cols * SizeOf(dtype));
  return View::Dense(memory.data(), dtype, rows, cols);
}

// Copies in tiles, since each element of a transposed matrix's row lies in another cache line.
template <size_t kSize>
void GatherElements(const std::byte* first, const Piece& piece, View out) {
  constexpr int64_t kTile = 32;
  for (int64_t tile = 0; tile < out.cols; tile += kTile) {
    const int64_t end = std::min(out.cols, tile + kTile);
    for (int64_t row = 0; row < out.rows; ++row) {
      const std::byte* from = first + row * piece.row_step * kSize;
      std::byte* to = out.as<std::byte>() + row * out.stride * kSize;
      for (int64_t col = tile; col < end; ++col)
        std::memcpy(to + col * kSize, from + col * piece.col_step * kSize, kSize);
    }
  }
}

// A rectangle of the cut's piece, in the tensor's type. It points into the tensor if its rows are contiguous there, and
// is otherwise copied to `memory`.
View SourceRectangle(const Cut& cut, Range rows, Range cols, HostBytes& memory) {
  const Piece& piece = cut.piece;
  const DType dtype = cut.tensor->dtype;
  const int64_t size = SizeOf(dtype);
  const std::byte* first =
      cut.tensor->data + (piece.offset + rows.begin * piece.row_step + cols.begin * piece.col_step) * size;
  if (piece.col_step == 1) return {const_cast<std::byte*>(first), dtype, rows.size, cols.size, piece.row_step};
  MOIETY_CHECK(IsPlainFloat(dtype), "only floats come transposed");
  const View copy = ViewIn(memory, dtype, rows.size, cols.size);
  (size == 2 ? GatherElements<2> : size == 4 ? GatherElements<4> : GatherElements<8>)(first, piece, copy);
  return copy;
}

// An index that does not fit I32 becomes -1, which CheckValues then refuses.
void NarrowIndices(const std::byte* from, int32_t* to, int64_t count) {
  for (int64_t i = 0; i < count; ++i) {
    int64_t index = 0;
    std::memcpy(&index, from + i * sizeof(index), sizeof(index));
    to[i] = index == static_cast<int32_t>(index) ? static_cast<int32_t>(index) : -1;
  }
}

void StoreRows(View from, View out) {
  const bool contiguous = from.dense() && out.dense();
  const int64_t run = contiguous ? out.elements() : out.cols;
  for (int64_t row = 0; row < (contiguous ? 1 : out.rows); ++row) {
    const auto* source = from.Rows(row, 1).as<std::byte>();
    const View to = out.Rows(row, 1);
    if (IsPlainFloat(from.dtype)) {
      Convert(source, from.dtype, to.data, out.dtype, run);
    } else if (from.dtype == DType::kI64) {
      NarrowIndices(source, to.as<int32_t>(), run);
    } else if (out.dtype == DType::kF32) {
      for (int64_t i = 0; i < run; ++i) to.as<float>()[i] = E8m0ToFloat(static_cast<uint8_t>(source[i]));
    } else {
      std::memcpy(to.data, source, run * SizeOf(out.dtype));
    }
  }
}

// Quantises all of every block that the rows touch, so that the result does not depend on the layout.
Status QuantiseRows(const Cut& cut, int64_t first_row, View out) {
  const Parameter& codes = *cut.codes;
  const WeightFormat format = codes.format();
  const bool scales = cut.parameter->role == Role::kScales;
  const int group = GroupSize(format);
  const int block_rows = codes.block_rows;
  const int per_code = InputsPerElement(format);
  // The floats that an element of `out` stands for.
  const int height = scales ? block_rows : 1;
  const int width = scales ? group : per_code;

  const int64_t left = cut.region.cols.begin * width / group * group;
  const int64_t right = std::min(RoundUp(cut.region.cols.end() * width, group), codes.total_inputs());
  HostBytes gathered;
  HostBytes code_memory;
  HostBytes scale_memory;
  for (int64_t done = 0; done < out.rows;) {
    const int64_t row = cut.region.rows.begin + first_row + done;
    const int64_t top = row * height / block_rows * block_rows;
    const int64_t wanted = RoundUp((row + out.rows - done) * height, block_rows) - top;
    const int64_t rows = std::min({int64_t{kFp8Group}, wanted, codes.total_rows() - top});
    const View floats = SourceRectangle(cut, {top, rows}, {left, right - left}, gathered);
    for (int64_t i = 0; i < rows; ++i) {
      if (!AllFinite(floats.Rows(i, 1).data, floats.dtype, floats.cols))
        return NotFinite(cut.tensor->name, codes.dtype());
    }
    const Weight packed{
        .values = ViewIn(code_memory, CodeType(format), rows, CodeCols(format, floats.cols)),
        .scales = ViewIn(scale_memory, ScaleType(format), CeilDiv(rows, block_rows), ScaleCols(format, floats.cols)),
        .scale_rows = block_rows};
    Quantise(floats, packed, codes.power_of_two);
    const View made = scales ? packed.scales : packed.values;
    const int64_t skipped = row - top / height;
    const int64_t taken = std::min(made.rows - skipped, out.rows - done);
    StoreRows(made.Rows(skipped, taken).Cols(cut.region.cols.begin - left / width, out.cols), out.Rows(done, taken));
    done += taken;
  }
  return OkStatus();
}

bool AllIndicesBelow(int limit, const void* values, int64_t count) {
  for (int64_t i = 0; i < count; ++i) {
    int32_t index = 0;
    std::memcpy(&index, static_cast<const std::byte*>(values) + i * sizeof(index), sizeof(index));
    if (index < 0 || index >= limit) return false;
  }
  return true;
}

bool AllGood(const Parameter& parameter, const void* values, int64_t count) {
  const DType dtype = parameter.dtype();
  if (parameter.role == Role::kFloats) return AllFinite(values, dtype, count);
  if (parameter.role == Role::kCodes) return dtype != DType::kF8E4M3 || AllCodesFinite(values, count);
  if (parameter.role == Role::kScales) return AllScalesUsable(values, dtype, count);
  return AllIndicesBelow(parameter.limit, values, count);
}

}  // namespace

Status NotFinite(const std::string& name, DType stored) {
  return Invalid("tensor ", Quoted(name), " holds NaN, infinity or a value too large for ", NameOf(stored));
}

Status BadValues(const Parameter& parameter, const std::string& name) {
  if (parameter.role == Role::kFloats) return NotFinite(name, parameter.dtype());
  if (parameter.role == Role::kCodes) return Invalid("tensor ", Quoted(name), " holds NaN (the FP8 code 0x7f or 0xff)");
  if (parameter.role == Role::kScales)
    return Invalid("tensor ", Quoted(name), " gives a scale that is NaN, infinite or above 2^32");
  return Invalid("tensor ", Quoted(name), " holds an index that is not from 0 to ", parameter.limit - 1);
}

Status CheckValues(const Parameter& parameter, View values, const std::string& name) {
  if (values.dense()) values = values.Shaped(1, values.elements());
  for (int64_t row = 0; row < values.rows; ++row) {
    if (!AllGood(parameter, values.Rows(row, 1).data, values.cols)) return BadValues(parameter, name);
  }
  return OkStatus();
}

Status ReadCut(const Cut& cut, int64_t first_row, View out) {
  if (cut.piece.quantise) {
    RETURN_IF_ERROR(QuantiseRows(cut, first_row, out));
  } else {
    HostBytes gathered;
    StoreRows(SourceRectangle(cut, {cut.region.rows.begin + first_row, out.rows}, cut.region.cols, gathered), out);
  }
  return CheckValues(*cut.parameter, out, cut.tensor->name);
}

}  // namespace moiety
