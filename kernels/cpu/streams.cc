// Backend::MixStreams (hyper-connections) on the CPU, with a task for each row. kernels/stream_args.h has the formulas.
#include <algorithm>
#include <array>
#include <cmath>

#include "kernels/cpu/ops.h"
#include "kernels/cpu/simd.h"
#include "kernels/stream_args.h"

namespace moiety::cpu {
namespace {

float Logistic(float x) { return 1 / (1 + std::exp(-x)); }

// X_i = post_i * update + sum_j C[j][i] * X_j, for one row's streams.
void JoinUpdate(const MixStreamsArgs& args, int64_t row, int64_t streams) {
  thread_local Scratch memory;
  const int64_t hidden = args.update.cols;
  const float* update = RowOf(args.update, row);
  float* x = RowOf(args.streams, row);
  if (!args.joins) {
    for (int64_t i = 0; i < streams; ++i) AddScaled(update, 1, hidden, x + i * hidden);
    return;
  }
  const float* post = RowOf(args.joins, row);
  const float* mixing = post + streams;
  const View before = memory.Matrix(streams, hidden);
  std::copy_n(x, args.streams.cols, before.as<float>());
  std::fill_n(x, args.streams.cols, 0.0F);
  for (int64_t i = 0; i < streams; ++i) {
    AddScaled(update, post[i], hidden, x + i * hidden);
    for (int64_t j = 0; j < streams; ++j) AddScaled(RowOf(before, j), mixing[j * streams + i], hidden, x + i * hidden);
  }
}

// Turns the n by n logits in `matrix` into weights whose rows and columns each sum to nearly 1.
void Sinkhorn(const MixStreamsArgs& args, int64_t n, float* matrix) {
  for (float* row = matrix; row < matrix + n * n; row += n) {
    const float top = *std::max_element(row, row + n);
    float sum = 0;
    for (int64_t i = 0; i < n; ++i) sum += row[i] = std::exp(row[i] - top);
    for (int64_t i = 0; i < n; ++i) row[i] = row[i] / sum + args.mix_eps;
  }
  const auto divide = [&](int64_t line_step, int64_t step) {
    for (int64_t line = 0; line < n; ++line) {
      float sum = 0;
      for (int64_t i = 0; i < n; ++i) sum += matrix[line * line_step + i * step];
      for (int64_t i = 0; i < n; ++i) matrix[line * line_step + i * step] /= sum + args.mix_eps;
    }
  };
  divide(1, n);
  for (int round = 1; round < args.iterations; ++round) {
    divide(n, 1);
    divide(1, n);
  }
}

}  // namespace

void MixStreams(Context& context, const MixStreamsArgs& args) {
  if (args.update.rows == 0) return;
  const int64_t hidden = args.update.cols;
  const int64_t n = args.streams.cols / hidden;
  const std::vector<float> weight = Widened(args.weight);
  context.threads.For(args.update.rows, args.fn.elements(), [&](int64_t r) {
    thread_local Scratch memory;
    JoinUpdate(args, r, n);
    const float* x = RowOf(args.streams, r);
    float* packed = memory.Matrix(1, PackedSize(args.streams.cols)).as<float>();
    PackRow(x, args.streams.cols, DType::kF32, packed);
    std::array<float, kMostStreams*(kMostStreams + 2)> m = {};
    Multiply({&packed, 1}, args.fn, false, View::Dense(m.data(), DType::kF32, 1, args.fn.rows));
    const float factor =
        1 / std::sqrt(SumOfSquares(x, args.streams.cols) / static_cast<float>(args.streams.cols) + args.eps);
    for (int64_t i = 0; i < args.fn.rows; ++i) {
      m[i] = m[i] * factor * args.scale.as<float>()[std::min<int64_t>(i / n, 2)] + args.base.as<float>()[i];
    }

    float* out = RowOf(args.out, r);
    std::fill_n(out, hidden, 0.0F);
    for (int64_t j = 0; j < n; ++j) AddScaled(x + j * hidden, Logistic(m[j]) + args.mix_eps, hidden, out);
    Normalize(out, SumOfSquares(out, hidden) / static_cast<float>(hidden), args.eps, weight, out);
    if (!args.next_joins) return;
    float* joins = RowOf(args.next_joins, r);
    for (int64_t i = 0; i < n; ++i) joins[i] = 2 * Logistic(m[n + i]);
    std::copy_n(m.begin() + 2 * n, n * n, joins + n);
    Sinkhorn(args, n, joins + n);
  });
}

}  // namespace moiety::cpu
