// An adapter matched to a model: by logical id, uncut, and still in the tensors that it came in.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "core/safetensors.h"
#include "lora/target.h"

namespace moiety {

// A strided matrix within a tensor. Offsets and strides count elements.
struct Matrix {
  const HostTensor* tensor = nullptr;
  int64_t offset = 0;
  int64_t rows = 0;
  int64_t cols = 0;
  int64_t row_stride = 0;
  int64_t col_stride = 1;

  // All of a tensor of one or two dimensions; a vector is a row.
  static Matrix Of(const HostTensor& tensor) {
    const int64_t cols = tensor.shape.back();
    return {&tensor, 0, tensor.shape.size() == 2 ? tensor.shape[0] : 1, cols, cols, 1};
  }

  explicit operator bool() const { return tensor != nullptr; }
  bool operator==(const Matrix&) const = default;

  Matrix Rows(Range range) const {
    return {tensor, offset + range.begin * row_stride, range.size, cols, row_stride, col_stride};
  }
  Matrix Cols(Range range) const {
    return {tensor, offset + range.begin * col_stride, rows, range.size, row_stride, col_stride};
  }
  // Rows `first`, `first` + `step`, and so on.
  Matrix EveryNthRow(int64_t first, int64_t step) const {
    return {tensor, offset + first * row_stride, rows / step, cols, row_stride * step, col_stride};
  }
  Matrix Transposed() const { return {tensor, offset, cols, rows, col_stride, row_stride}; }
};

// y += scale * (b a x + bias)
struct Pair {
  Matrix a;     // [rank, in]
  Matrix b;     // [out, rank]
  Matrix bias;  // [1, out]. Optional.
  float scale = 0;

  explicit operator bool() const { return static_cast<bool>(a); }
  int rank() const { return static_cast<int>(a.rows); }
};

struct PartFactors {
  std::vector<Pair> pairs;  // None, one, or one for each routed expert; an expert's may be empty.
  Pair shared;              // The whole shared MLP's, under mix placement.
  bool one_a = false;       // Every routed expert has the same A.
  bool one_b = false;
  bool fused = false;  // The routed experts' gate and up are one matrix to the adapter, with one A.
};

struct TargetFactors {
  std::vector<PartFactors> parts;
  const HostTensor* replacement = nullptr;

  bool adapted() const;
};

// A tensor that may be nothing but the base model's own, saved along with the adapter.
struct BaseCopy {
  const HostTensor* tensor = nullptr;
  std::string parameter;     // Its name in the base model.
  std::vector<int> targets;  // What it replaces if it differs. With none, a difference is refused.
  bool differs = false;
};

// It points into its own tensors, so it stays where it is made.
struct Adapter {
  Adapter() = default;
  Adapter(const Adapter&) = delete;
  Adapter& operator=(const Adapter&) = delete;

  TensorSet source;
  std::vector<TargetFactors> targets;  // In the model's order.
  std::vector<BaseCopy> copies;
  std::vector<std::string> warnings;
};

// Makes replacements of the copies that differ from the base.
void ApplyCopies(Adapter& adapter);

// Refuses NaN and infinity, by the tensor's name, in share `share` of `shares` of the adapter's bytes.
Status CheckFinite(const Adapter& adapter, int share, int shares, int threads);

}  // namespace moiety
