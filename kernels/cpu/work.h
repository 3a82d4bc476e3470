// What every CPU operation works with: threads, scratch memory and rows of floats.
#pragma once

#include <absl/functional/function_ref.h>

#include <cstdint>
#include <vector>

#include "core/view.h"

namespace moiety::cpu {

class Threads {
 public:
  explicit Threads(int count) : count_(count) {}

  // Calls work(0) .. work(tasks - 1) in any order. `cost` is a task's multiply-adds in a matrix product, or the
  // equivalent: work that is not worth waking other threads for stays on this one.
  void For(int64_t tasks, int64_t cost, absl::FunctionRef<void(int64_t)> work) const;
  // Calls `work` with each row number of `view`, for a few operations on each element.
  void ForRows(const View& view, absl::FunctionRef<void(int64_t)> work) const { For(view.rows, 4 * view.cols, work); }

 private:
  int count_;
};

// Grows to the largest request. Contents do not last from one call to the next.
class Scratch {
 public:
  // Dense F32, starting on a cache line.
  View Matrix(int64_t rows, int64_t cols);

 private:
  std::vector<float> memory_;
};

template <typename T = float>
T* RowOf(const View& view, int64_t row) {
  return view.as<T>() + row * view.stride;
}

// A row of F32 or BF16 values, as floats.
std::vector<float> Widened(const View& view, int64_t row = 0);

void FillZeros(const View& view);

// out += scale * x
inline void AddScaled(const float* x, float scale, int64_t count, float* out) {
#pragma omp simd
  for (int64_t i = 0; i < count; ++i) out[i] += scale * x[i];
}

inline void ScaleRow(float scale, int64_t count, float* x) {
#pragma omp simd
  for (int64_t i = 0; i < count; ++i) x[i] *= scale;
}

// out = weight * x / sqrt(mean_square + eps). `out` may be `x`.
void Normalize(const float* x, float mean_square, float eps, const std::vector<float>& weight, float* out);

}  // namespace moiety::cpu
