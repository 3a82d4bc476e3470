// An adapter that has been matched to a model. Its factors are views into the tensors that it arrived in: they are not
// sharded yet, and those of experts are indexed by logical id.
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

// The two LoRA factors of one matrix: y += scale * (b a x + bias).
struct Pair {
  Matrix a;     // [rank, in]
  Matrix b;     // [out, rank]
  Matrix bias;  // [1, out]. Optional.
  float scale = 0;

  explicit operator bool() const { return static_cast<bool>(a); }
  int rank() const { return static_cast<int>(a.rows); }
};

// The factors for one part of a target, such as its q_proj.
struct PartFactors {
  std::vector<Pair> pairs;  // None, one, or one for each routed expert; an expert's may be empty.
  Pair shared;              // Under mix placement, the factors of the whole shared MLP.
  bool one_a = false;       // Every routed expert has the same A.
  bool one_b = false;
  bool fused = false;  // The adapter treats the routed experts' gate and up as one matrix, with one A.
};

struct TargetFactors {
  std::vector<PartFactors> parts;
  const HostTensor* replacement = nullptr;  // A whole weight that is used instead of the base weight.

  bool adapted() const;
};

// A whole tensor that PEFT saved along with the adapter. Usually it equals the base model's, and is then ignored.
struct BaseCopy {
  const HostTensor* tensor = nullptr;
  std::string parameter;     // Its name in the base model.
  std::vector<int> targets;  // The weights that it replaces if it differs. If empty, a difference is refused.
  bool differs = false;
};

// It cannot be copied or moved, since its factors point into `source`.
struct Adapter {
  Adapter() = default;
  Adapter(const Adapter&) = delete;
  Adapter& operator=(const Adapter&) = delete;

  TensorSet source;
  std::vector<TargetFactors> targets;  // In the model's order.
  std::vector<BaseCopy> copies;
  std::vector<std::string> warnings;
};

// Turns the copies that were found to differ from the base into replacements.
void ApplyCopies(Adapter& adapter);

// Refuses NaN and infinity, naming the tensor. Several callers can divide the work: this call reads only share `share`
// of `shares` of the adapter's values.
Status CheckFinite(const Adapter& adapter, int share, int shares, int threads);

}  // namespace moiety
