// Helpers that every CPU operation uses: a parallel loop, scratch memory, and small functions on rows of floats.
#pragma once

#include <absl/functional/function_ref.h>

#include <cmath>
#include <cstdint>
#include <vector>

#include "core/view.h"

namespace moiety::cpu {

class Threads {
 public:
  explicit Threads(int count) : count_(count) {}

  // Calls work(0) .. work(tasks - 1), in any order and in parallel. `cost` estimates one task's time, as a number of
  // multiply-adds. If the total is too small to be worth waking other threads, all tasks run on the calling one.
  void For(int64_t tasks, int64_t cost, absl::FunctionRef<void(int64_t)> work) const;
  // Calls `work` with each row number of `view`, assuming a cost of a few operations for each element.
  void ForRows(const View& view, absl::FunctionRef<void(int64_t)> work) const { For(view.rows, 4 * view.cols, work); }

 private:
  int count_;
};

// Temporary memory that grows to the largest request so far. Each call of Matrix invalidates the previous result.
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

inline float Sigmoid(float x) { return 1 / (1 + std::exp(-x)); }

// The factors of an RMSNorm: its weights plus `offset`.
inline std::vector<float> NormFactors(const View& weight, float offset) {
  std::vector<float> factors = Widened(weight);
  for (float& factor : factors) factor += offset;
  return factors;
}

// out = weight * x / sqrt(mean_square + eps). `out` may be `x`.
void Normalize(const float* x, float mean_square, float eps, const std::vector<float>& weight, float* out);

}  // namespace moiety::cpu
