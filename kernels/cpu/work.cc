// The parallel loop (on OpenMP), scratch memory and row helpers of work.h.
#include "kernels/cpu/work.h"

#include <algorithm>
#include <cmath>
#include <cstring>

namespace moiety::cpu {
namespace {

// The least cost of a loop that is run in parallel, and of the tasks that a thread takes at a time. Each is some
// microseconds of work.
constexpr int64_t kLeastSharedCost = 1 << 18;
constexpr int64_t kLeastChunkCost = 1 << 15;

}  // namespace

void Threads::For(int64_t tasks, int64_t cost, absl::FunctionRef<void(int64_t)> work) const {
  if (count_ <= 1 || tasks <= 1 || tasks * cost < kLeastSharedCost) {
    for (int64_t i = 0; i < tasks; ++i) work(i);
    return;
  }
#pragma omp parallel for num_threads(count_) schedule(dynamic, CeilDiv(kLeastChunkCost, cost))
  for (int64_t i = 0; i < tasks; ++i) work(i);
}

View Scratch::Matrix(int64_t rows, int64_t cols) {
  constexpr int64_t kLine = 64;
  const size_t size = rows * cols + kLine;
  if (memory_.size() < size) {
    memory_.clear();
    memory_.resize(size);
  }
  const auto address = reinterpret_cast<intptr_t>(memory_.data());
  return View::Dense(reinterpret_cast<void*>(RoundUp(address, kLine)), DType::kF32, rows, cols);
}

std::vector<float> Widened(const View& view, int64_t row) {
  std::vector<float> values(view.cols);
  Convert(view.Rows(row, 1).data, view.dtype, values.data(), DType::kF32, view.cols);
  return values;
}

void FillZeros(const View& view) {
  if (view.elements() == 0) return;
  if (view.dense()) {
    std::memset(view.data, 0, view.bytes());
    return;
  }
  for (int64_t r = 0; r < view.rows; ++r) FillZeros(view.Rows(r, 1));
}

void Normalize(const float* x, float mean_square, float eps, const std::vector<float>& weight, float* out) {
  const float scale = 1 / std::sqrt(mean_square + eps);
  const float* weights = weight.data();
  const int64_t count = std::ssize(weight);
#pragma omp simd
  for (int64_t i = 0; i < count; ++i) out[i] = weights[i] * (x[i] * scale);
}

}  // namespace moiety::cpu
