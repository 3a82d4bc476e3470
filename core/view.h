// Non-owning matrices, and the index arithmetic that goes with them.
#pragma once

#include <cstdint>

#include "core/dtype.h"

namespace moiety {

constexpr int64_t CeilDiv(int64_t value, int64_t divisor) { return (value + divisor - 1) / divisor; }
constexpr int64_t RoundUp(int64_t value, int64_t multiple) { return CeilDiv(value, multiple) * multiple; }

struct Range {
  int64_t begin = 0;
  int64_t size = 0;

  int64_t end() const { return begin + size; }
  bool operator==(const Range&) const = default;
};

// A row-major matrix that someone else owns, in host or device memory. A default View is absent, and converts to false.
struct View {
  void* data = nullptr;
  DType dtype = DType::kF32;
  int64_t rows = 0;
  int64_t cols = 0;
  int64_t stride = 0;  // Elements from one row to the next.

  static View Dense(void* data, DType dtype, int64_t rows, int64_t cols) { return {data, dtype, rows, cols, cols}; }

  explicit operator bool() const { return data != nullptr; }
  bool dense() const { return stride == cols || rows <= 1; }
  int64_t elements() const { return rows * cols; }
  int64_t bytes() const { return elements() * SizeOf(dtype); }

  template <typename T>
  T* as() const {
    return static_cast<T*>(data);
  }
  View Rows(int64_t begin, int64_t count) const {
    return {as<char>() + begin * stride * SizeOf(dtype), dtype, count, cols, stride};
  }
  View Cols(int64_t begin, int64_t count) const {
    return {as<char>() + begin * SizeOf(dtype), dtype, rows, count, stride};
  }
  // Reinterprets the memory, from its first element, as a dense matrix of another shape.
  View Shaped(int64_t new_rows, int64_t new_cols) const { return Dense(data, dtype, new_rows, new_cols); }
};

}  // namespace moiety
